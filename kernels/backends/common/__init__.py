"""What the Triton and the Gluon kernels share."""
