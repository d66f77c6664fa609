"""Reads the files that a spec names into one typed table.

`loader.load_table` is the entry point, and `parts.iter_table_parts` its streaming form for prediction. The `readers`
turn each file into a `RawTable`; `file_sets`, `join` and `reshape` combine these and add derived columns; and `Table`
converts columns to numbers, categories or text on request.
"""
