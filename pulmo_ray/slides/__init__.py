"""Slide to uint8 tiles: readers, scale, tissue and tiling."""
