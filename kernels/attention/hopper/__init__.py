"""Gluon attention kernels for Hopper cards (H100, H200)."""
