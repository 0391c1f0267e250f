"""Tiles to embeddings: the catalogue, weights and tuned inference."""
