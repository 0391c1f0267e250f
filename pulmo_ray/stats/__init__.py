"""Predictions to tables: metrics, resampling, tests and reader studies."""
