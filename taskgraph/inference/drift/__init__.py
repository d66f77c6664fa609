"""Detect cells of new rows that are unlike the training rows: another notation, unit or language.

A model would silently predict from such cells, so two kinds of check stop it. A cell that is invalid by itself, such
as 1.7 among centimeters, is an error in any batch. Cells that are plausible one by one, such as blanks, are an error
only if they make up most of a column.
"""

from taskgraph.inference.drift.detector import DriftDetector

__all__ = ["DriftDetector"]
