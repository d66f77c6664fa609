"""The command line: a thin layer over taskgraph.api."""
