"""Tiles to a LoRA adapter, by DINO (Caron et al. 2021)."""
