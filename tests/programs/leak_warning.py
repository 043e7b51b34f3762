"""Leaks 10 MB per round, and writes to stderr just before the traced block ends."""

import sys

import fitprobe

retained = []
with fitprobe.trace():
    for _ in range(12):
        retained.append(b"1" * 10_000_000)  # the line to change
        fitprobe.mark("round")
    print("last line of the block", file=sys.stderr)
