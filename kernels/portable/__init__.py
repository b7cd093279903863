"""Triton kernels for every card. `plain` holds a PyTorch twin of each step, under the same name."""
