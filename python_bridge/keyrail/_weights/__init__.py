"""Files of named tensors, in the safetensors format."""
