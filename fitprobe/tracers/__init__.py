"""Allocation and line tracers, each of which runs for a bounded window."""
