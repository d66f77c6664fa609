"""Compiles the text of a spec to a checked `Plan` for each variant. It reads no data.

The entry point is `spec.build_spec`, whose module lists the passes. `plan` has the resulting types, and `options` has
the options of each statement. `ablations.add_ablations` adds the variants of `run --ablate`.

Terms:

- Node: an input (features), a layer (a net with no label) or a task (a net with a label and a loss).
- Feed: an edge of the DAG, by which a layer or a task reads the output of another node.
- Goal: a task whose score matters. The other tasks are auxiliary.
- Stage: a period of training that minimizes the losses of some tasks. Stages run in order.
- Variant: one experiment. The base is the spec's top-level statements, and each `variant` block changes those.
- Sweep: a `sweep(...)` value, which expands a variant to one variant for each of its values.
- Candidate: one combination of a variant's `choose(...)` values. Each fold selects one by validation loss.
- Draft: the merged statements of a variant or a candidate, before their options are validated.
- Member: one of the models whose predictions are averaged, for each fold and seed.
- Blend: a task's prediction combined with those of further models, such as trees.
- Constrained task: one with an `epsilon`. In later stages the gate reverts steps that take its loss over the bound.
- Level: the columns that group rows into units, such as sentences. See `levels`.
- Pointer: a task that predicts, for each row, a row of the same unit, such as a word's syntactic head.
"""
