"""Follows the pipelines of diffusers."""
