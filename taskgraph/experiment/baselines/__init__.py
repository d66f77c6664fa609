"""`run --baselines`: standard models from scikit-learn and LightGBM, on the inputs and folds of a run."""
