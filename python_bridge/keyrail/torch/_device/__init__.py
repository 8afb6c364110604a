"""PyTorch's tensors on Keyrail's devices. adapter/adapter.h says how it works."""
