"""Prints what interpreter options change, and then leaks if its argument is `leak`."""

import sys

import fitprobe

print(sys.flags, sys.warnoptions, sys._xoptions, __debug__, __doc__, sys.stdout.write_through)
print(sys.argv, sys.orig_argv, sys.path, sorted(globals()), __file__, type(__loader__))
retained = []
for _ in range(10 if sys.argv[1:] == ["leak"] else 0):
    retained.append(b"x" * 5_000_000)
    fitprobe.mark("round")
