"""Benchmarks of fitprobe and other profilers. Run `python -m benchmarks --help` from the checkout."""
