"""Marks two names, and reads a mapped file of 100 MB before the last mark."""

import json
import mmap

import psutil

import fitprobe

with open("data", "w+b") as file, fitprobe.trace(print_report=False):
    for _ in range(100):
        file.write(b"x" * 1_000_000)
    file.flush()
    for _ in range(3):
        fitprobe.mark("load")
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        mapping.find(b"y")
        rss_bytes = psutil.Process().memory_info().rss
        fitprobe.mark("read")
print("RESULTS", json.dumps({"rss_bytes": rss_bytes}))
