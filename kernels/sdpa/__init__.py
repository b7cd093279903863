"""What SDPA means: whether a call goes sparse, and its lowering to our op. Compiled and eager calls share it."""
