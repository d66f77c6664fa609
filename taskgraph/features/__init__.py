"""Turns the columns of a table into the features that a net reads.

`prepare.prepare_variants` reads each table once, and returns a `VariantData` with the raw blocks of each variant. A
`preprocessor.Preprocessor` then fits those blocks for one replica, and encodes them. For a saved run,
`replay.replay_blocks` reads new rows into the same blocks, and `profiles` summarizes the table for the drift check.

Terms:

- Source: one value of an `input` statement, such as a column or `text("column")`. See `sources`.
- Block: raw features of one kind for every row, such as numbers or term counts. See `blocks`.
- Layout: a block without its values, which is what a run saves of it.
- Replica: one fold, seed and member, with its own training rows.
- State: the arrays that a block has fitted on a replica's training rows, such as means or a vocabulary.
- Input key: the text of an input's sources (`get_input_key`). Inputs with equal keys share their blocks.
- Term: a sparse feature of a text, such as a word or an n-gram.
- Sentinel: a number far outside its column's range, such as -999, which is treated as a code and not as a value.
- Flag: a binary feature that marks a blank or a sentinel in a numeric column.
- Export: a standalone copy of a trained model, in which `Block.encode_tensor` replaces `Block.encode`.
- Format 1: the oldest version of the run directory, which is still read.

Items, pieces and the blocks of an encoder, which are its layers, are defined in `taskgraph.encoders`.
"""
