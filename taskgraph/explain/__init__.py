"""Explain predictions by predicting perturbed copies of rows: permutation importance and Shapley values."""
