"""Takes apart what an attention is given: masks, biases, repeated heads and grids."""
