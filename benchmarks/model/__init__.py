"""A step of a whole model, with random weights: `python -m benchmarks.model`."""
