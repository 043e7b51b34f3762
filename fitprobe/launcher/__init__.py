"""Runs a job in a separate `python` process, with tracing enabled before its first line."""
