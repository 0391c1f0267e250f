"""Spreadsheet to samples and folds."""
