"""Decision trees: fitting with LightGBM, and evaluation without it."""
