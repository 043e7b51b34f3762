"""Traverses the Python heap without calling or modifying its objects. Contains no framework-specific code."""
