"""One file for each aggregator, and one line in `mil.registry`."""
