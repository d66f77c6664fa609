"""Drawings of a plan's graph. `graph_figure` decides what is shown, and each renderer draws it in one format."""
