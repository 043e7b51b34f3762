"""Mechanisms that keep the job's behaviour unchanged and its data private."""
