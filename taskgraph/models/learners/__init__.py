"""The kinds of net that a node can have."""
