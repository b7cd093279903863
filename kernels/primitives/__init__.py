"""What the planning kernels and the attention kernels share."""
