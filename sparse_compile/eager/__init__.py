"""Sparse attention for modules that are never compiled."""
