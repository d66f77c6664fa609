"""One reader for each file format. `dispatch.read_file` chooses among them."""
