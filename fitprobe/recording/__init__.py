"""Samples a running process, takes heap snapshots and writes the trace."""
