"""Formats results. An outline defines the content, and one renderer per format defines its appearance."""
