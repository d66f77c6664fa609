"""The Python API, on which the command line is built. Each module imports torch and pandas only when it needs them."""
