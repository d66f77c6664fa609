"""The roles that `new` infers for a table's columns, and the reading of single columns that its steps share."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from taskgraph.data.detection.dependence import ComparableColumn
from taskgraph.data.labels import Label
from taskgraph.diagnostics import SpecError
from taskgraph.scaffold.level_inference import SentenceColumns
from taskgraph.tables.categories import read_categories
from taskgraph.tables.media_paths import MediaModality
from taskgraph.tables.table import Table
from taskgraph.tables.type_inference import diagnose_categorical

type InputKind = Literal["numbers", "categories", "words"]


@dataclass
class InferredSchema:
    """The inferred role of each column of a table."""

    options: dict[str, str] = field(default_factory=dict)  # `id`, `group`, `split` and `order`, in spec syntax
    reserved: set[str] = field(default_factory=set)  # the columns of keys, labels and files
    inputs: dict[str, InputKind] = field(default_factory=dict)
    media_columns: dict[str, MediaModality] = field(default_factory=dict)  # inputs that name images or recordings
    excluded: dict[str, str] = field(default_factory=dict)  # with the reason
    leaking_columns: list[str] = field(default_factory=list)
    suggested_tasks: list[str] = field(default_factory=list)  # columns that could be intermediate tasks
    coded_labels: set[str] = field(default_factory=set)  # labels of a few integers, which are read as classes
    unit_keys: dict[str, str] = field(default_factory=dict)  # by label, the key within which it is constant
    sentences: SentenceColumns | None = None
    sparse_key: str | None = None  # a key that is written only on the first of its rows

    def add_input(self, table: Table, name: str) -> None:
        """Add the column `name` of `table` to `inputs` with its kind, or to `excluded` with the reason."""
        column = table.get_column(name)
        if column.is_metadata:
            self.excluded[name] = "bookkeeping"
            return
        if "*" in name or name.endswith("\\"):
            self.excluded[name] = "a spec cannot spell a name with `*` or a last `\\`"
            return
        try:
            kind = table.infer_type(name, None)
            if kind == "numbers" and column.is_text:
                table.read_numbers([name], None)
        except SpecError as error:
            self.excluded[name] = f"{error.diagnostics[0].message}; {error.diagnostics[0].hint}"
            return
        diagnostic = diagnose_categorical(column, None) if kind == "categories" else None
        if diagnostic is None:
            self.inputs[name] = kind
        elif diagnostic.code == "free_text_column":
            self.inputs[name] = "words"
        else:
            self.excluded[name] = diagnostic.message

    def get_text_flags(self) -> dict[str, bool]:
        """Return for each of `inputs` whether it is read as text, as the detectors need it."""
        return {name: kind == "words" for name, kind in self.inputs.items()}


def read_comparable_column(table: Table, name: str, rows: np.ndarray | slice = slice(None)) -> ComparableColumn:
    """Return `rows` of the column `name` as numbers or as category codes, by its inferred type."""
    if table.infer_type(name, None) == "numbers":
        return ComparableColumn(table.read_numbers([name], None, np.float64)[rows, 0], is_ordered=True)
    codes = read_categories(table.get_column(name)).codes[rows]
    return ComparableColumn(np.where(codes < 0, np.nan, codes), is_ordered=False)


def read_column_as_label(table: Table, name: str) -> Label:
    """Return the column `name` as a label for the detectors, without the options of a task."""
    column = read_comparable_column(table, name)
    classes = () if column.is_ordered else read_categories(table.get_column(name)).names
    return Label((name,), classes, "", column.values[:, None])
