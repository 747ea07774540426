"""Times kernrt on a GPU, beside the peers that are installed. Run `python -m benchmarks --help`."""
