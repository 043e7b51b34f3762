"""The trace file: the only interface between recording and analysis."""
