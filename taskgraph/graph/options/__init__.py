"""The pydantic models of each statement's options: the one source for validation, defaults and the reference.

`option_model` has the two base classes. An `Options` holds what is in a statement's braces. A `Choice` is a value that
is written as a word or a call, such as `linear` or `mlp(64)`. The entry points are `Options.from_tree` and
`resolve_choice`. In a field's value, None usually stands for `auto`: the data decides it later.

The docstring of a `Choice` and the description of a field are shown to users, in docs/reference.md and on hover. The
description of a required field is the hint that is shown when it is missing.
"""
