"""Presents the findings of a run: in the terminal, as an HTML page, and as table and figure files."""
