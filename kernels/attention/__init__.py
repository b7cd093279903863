"""The forward and backward kernels, which solve a `Problem`: in PyTorch, in Triton, and in Gluon for Hopper."""
