"""Detects from the rows what would leak across a split: keys, duplicates and time series."""
