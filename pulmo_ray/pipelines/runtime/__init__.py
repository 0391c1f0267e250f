"""Ray's set-up, and the patterns that the pipelines run on it."""
