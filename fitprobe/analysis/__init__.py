"""Computes trends, findings and the ledger from a trace alone."""
