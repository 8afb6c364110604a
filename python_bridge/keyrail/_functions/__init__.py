"""The functions at the top of the package, which follow NumPy and the array API standard."""
