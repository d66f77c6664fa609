"""Serve a model over HTTP. These modules need the extra `serve`."""
