"""Every step in PyTorch: the CPU path, the last fallback on a GPU, and the readable statement of the kernels."""
