"""Attention in PyTorch: for the CPU, as the last fallback on a GPU, and as the statement of what the kernels do."""
