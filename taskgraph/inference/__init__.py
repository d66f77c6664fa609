"""Predict new rows with saved models, check them for drift, and write the predictions."""
