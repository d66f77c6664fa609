"""A table's rows as the variants of a spec use them: ids, labels, groups and folds."""

from dataclasses import dataclass, field

import numpy as np

from taskgraph.data.labels import Label
from taskgraph.data.splits import Fold
from taskgraph.data.units import Units
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.tables.conventions import ReadConventions


@dataclass(eq=False)
class Dataset:
    """A table under one set of `data` options. Variants that have the same one share their replicas."""

    name: str
    options: DataOptions
    ids: np.ndarray
    groups: np.ndarray  # a code for each row
    clusters: np.ndarray  # codes of the independent samples: the groups or, in a series, blocks of adjacent rows
    folds: list[Fold]
    stratification_labels: list[Label]  # the base's labels, its goal first; they decide the splits of every variant
    required_labels: list[tuple[Label, float]]  # the labels of the base and this variant, with the `labelled` fraction
    mix_mask: np.ndarray | None  # the rows that have the value that `mix` names
    notes: list[str]  # what was inferred from the data
    units: Units | None = None  # at the levels of every variant
    weights: np.ndarray | None = None  # of each row, if the spec names a column of them
    digest: str = ""  # of the table and the files that sources name; set once all the inputs are read
    conventions: ReadConventions = field(kw_only=True)  # how the table's cells were read
