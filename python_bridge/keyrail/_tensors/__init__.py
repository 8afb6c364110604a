"""What Python adds to tensors and symbolic numbers: methods, text, subclasses and containers."""
