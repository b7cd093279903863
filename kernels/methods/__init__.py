"""Selection rules. Each turns q, k and v into a `Plan` that the same kernels run."""
