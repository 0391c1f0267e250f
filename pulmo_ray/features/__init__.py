"""Embeddings to bags and back: the Parquet store, import and export."""
