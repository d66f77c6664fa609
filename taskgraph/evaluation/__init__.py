"""Scores, confidence intervals and comparisons of test predictions. Presentation is left to `report`."""
