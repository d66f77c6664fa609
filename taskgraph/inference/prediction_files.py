"""Convert predictions to table columns, and write predictions.csv and other output tables."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, product
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from taskgraph.escaping import FORMULA_PATTERN, SAFE_CELL_PATTERN, escape_for_spreadsheet
from taskgraph.metrics.conformal import compute_interval_bounds
from taskgraph.metrics.decisions import DecisionRule
from taskgraph.storage.results import VariantResult

PREDICTIONS_FILE = "predictions.csv"
PART_ROWS = 1 << 17  # rows that are converted and written at once
SEPARATORS = {".csv": ",", ".tsv": "\t"}


def build_prediction_columns(
    task: str, columns: Sequence[str], classes: Sequence[str], predictions: np.ndarray, decision: DecisionRule
) -> dict[str, pa.Array]:
    """Return the output columns for the `predictions` of `task`, which have shape (row, label column, class).

    The `columns` of a wildcard label are named task[column]. `classes` is empty for regression.
    """
    arrays = {}
    decided = decision.predict_classes(predictions) if classes else predictions[..., 0]
    for index, column in enumerate(columns):
        name = f"{task}[{column}]" if len(columns) > 1 else task
        values = predictions[:, index]
        if decision.positions is not None:  # a pointer, whose classes are distances
            distances = decided[:, 0] - len(classes) // 2
            probabilities = np.take_along_axis(values, decided, 1)[:, 0]
            positions = np.where(distances, decision.positions + distances, 0)
            return {name: pa.array(positions), f"{name}:probability": pa.array(probabilities, pa.float32())}
        arrays[name] = pa.array(classes).take(decided[:, index]) if classes else pa.array(values[:, 0])
        for class_index, class_name in enumerate(classes):
            arrays[f"{name}:{class_name}"] = pa.array(values[:, class_index], pa.float32())
        if decision.interval is not None:
            low, high = compute_interval_bounds(values[:, 0], decision.interval[..., index, :])
            arrays |= {f"{name}:low": pa.array(low), f"{name}:high": pa.array(high)}
    return arrays


def write_predictions(variants: Collection[VariantResult], path: Path) -> None:
    """Write the test predictions of all `variants` and seeds to the CSV file `path`."""
    with path.open("wb") as file:
        for table in _iter_parts(variants):
            csv.write_csv(_escape_formulas(table), file, csv.WriteOptions(include_header=not file.tell()))


def build_prediction_frame(variants: Collection[VariantResult]) -> pd.DataFrame:
    """Return the test predictions of all `variants` and seeds.

    They are concatenated in pandas, since a task may have classes in one variant and numbers in another.
    """
    parts = (_build_columns(variant, seed) for variant in variants for seed in range(variant.plan.train.seeds))
    return pd.concat([pa.table(columns).to_pandas() for columns in parts], ignore_index=True)


def _iter_parts(variants: Collection[VariantResult]) -> Iterator[pa.Table]:
    """Yield the predictions in tables of up to `PART_ROWS` rows, each with the columns of all `variants`."""
    names = dict.fromkeys(name for variant in variants for name in _build_columns(variant, 0, slice(1)))
    for variant in variants:
        for seed, start in product(range(variant.plan.train.seeds), range(0, len(variant.rows) or 1, PART_ROWS)):
            columns = _build_columns(variant, seed, slice(start, start + PART_ROWS))
            yield pa.table({name: columns.get(name, pa.nulls(len(columns["id"]))) for name in names})


def _build_columns(variant: VariantResult, seed: int, rows: slice = slice(None)) -> dict[str, pa.Array]:
    row_count = len(variant.rows[rows])
    columns = {
        "id": pa.array(variant.ids[rows]),
        "variant": pa.repeat(variant.plan.name, row_count),
        "seed": pa.repeat(seed, row_count),
        "fold": pa.array(variant.folds[rows]),
    }
    for name, task in variant.tasks.items():
        decision = task.get_decision_rule(seed, rows)
        columns |= build_prediction_columns(name, task.columns, task.classes, task.predicted[seed, rows], decision)
    return columns


def write_table(parts: Iterator[pa.Table], file: BinaryIO, suffix: str) -> int:
    """Write `parts` to `file` in the format that `suffix` names, and return the number of rows."""
    parts = parts if suffix == ".parquet" else map(_escape_formulas, parts)
    first = next(parts)
    if suffix == ".parquet":
        writer = parquet.ParquetWriter(file, first.schema)
    else:
        writer = csv.CSVWriter(file, first.schema, write_options=csv.WriteOptions(delimiter=SEPARATORS[suffix]))
    row_count = 0
    with writer:
        for part in chain([first], parts):
            writer.write_table(part)
            row_count += len(part)
    return row_count


def _escape_formulas(table: pa.Table) -> pa.Table:
    """Apply `escape_for_spreadsheet` to every column name and text cell of `table`."""
    columns = []
    for column in table.columns:
        if column.type in (pa.string(), pa.large_string()):
            is_formula = pc.and_not(
                pc.match_substring_regex(column, FORMULA_PATTERN), pc.match_substring_regex(column, SAFE_CELL_PATTERN)
            )
            column = pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
        columns.append(column)
    return pa.table(columns, list(map(escape_for_spreadsheet, table.column_names)))
