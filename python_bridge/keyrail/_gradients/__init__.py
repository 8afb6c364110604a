"""The Python side of autograd and autocast."""
