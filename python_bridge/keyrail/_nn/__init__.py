"""The layers of `keyrail.nn` that adapt their arguments before they call an operator."""
