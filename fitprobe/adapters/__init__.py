"""One module for each framework feature. Only these import a framework or use its private names."""
