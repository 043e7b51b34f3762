"""Retains 10 MB until the process exits."""

retained = [b"1" * 10_000_000]
