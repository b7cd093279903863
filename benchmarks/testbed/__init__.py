"""A small video diffusion model, for measuring quality over whole generations."""
