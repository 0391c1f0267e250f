"""Bags to predictions: aggregators, objectives and the fit loop."""
