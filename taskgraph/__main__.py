"""The entry point of `python -m taskgraph`."""

from taskgraph.cli.main import main

if __name__ == "__main__":
    main()
