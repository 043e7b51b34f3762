"""Prints the state that a launcher could change, echoes one line of stdin, and exits with status 7."""

import os
import sys

print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sorted(globals()), input())
print(sorted(os.environ.items()), [name for name in ("keras", "tensorflow", "numpy") if name in sys.modules])
sys.exit(7)
