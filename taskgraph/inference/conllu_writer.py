"""Write predictions as CoNLL-U."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa

from taskgraph.diagnostics import make_error
from taskgraph.graph.levels import is_pointer
from taskgraph.graph.options.source_options import Word
from taskgraph.graph.plan import Input, Plan, Task, normalize_name
from taskgraph.graph.registry import get_loss
from taskgraph.tables.columns import cast_to_text
from taskgraph.tables.readers.conllu import BLANK, FIELDS, LINES, RELATION
from taskgraph.tables.readers.sentences import POSITION, SENTENCE, WORD
from taskgraph.tables.table import Table

SIGNATURE = "# generator = taskgraph\n"
_WORD_LINE = re.compile(r"^\d+\t.*", re.MULTILINE)
_PREDICTABLE_FIELDS = FIELDS[2:-1]


def write_conllu(plan: Plan, tables: Iterable[Table], parts: Iterable[pa.Table], file: BinaryIO) -> int:
    """Write the words of `tables` with their predictions in `parts` to `file`, and return the number of words."""
    predictions = pa.concat_tables(parts)
    tables = list(tables)
    # A word's entry is its line, with the comments and multiword tokens before it and the sentence break after it.
    if all(LINES in table for table in tables):
        rows = np.arange(len(predictions))
        entries = [entry for table in tables for entry in table.get_column(LINES).array.to_pylist()]
    else:
        rows, entries = _build_entries(plan, tables)
    predicted_fields, predicted_attributes = _assign_fields(plan, predictions.take(rows))
    file.write(SIGNATURE.encode())
    for row, entry in enumerate(entries):
        line = next(_WORD_LINE.finditer(entry))
        fields = dict(zip(FIELDS, line[0].split("\t"), strict=True))
        fields |= {name: values[row] for name, values in predicted_fields.items()}
        attributes = [
            attribute
            for attribute in fields["misc"].split("|")
            if attribute != BLANK and attribute.partition("=")[0] not in predicted_attributes
        ]
        attributes += [f"{name}={values[row]}" for name, values in predicted_attributes.items()]
        fields["misc"] = "|".join(attributes) or BLANK
        prefix = entry[: line.start()].replace(SIGNATURE, "")
        file.write(f"{prefix}{'\t'.join(fields.values())}{entry[line.end() :]}\n".encode())
    return len(entries)


def _assign_fields(plan: Plan, predictions: pa.Table) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the `predictions` that CoNLL-U has a field for, by field, and the others by their attribute in MISC."""

    def format_column(name: str) -> list[str]:
        return _sanitize_fields(cast_to_text(predictions[name]).to_pylist())

    task_by_field: dict[str, str] = {}
    for name, task in plan.tasks.items():  # upstream first, so the later of two tasks wins
        field = _find_field(task)
        if field and name in predictions.column_names:
            task_by_field[field] = name
    if RELATION in task_by_field:
        task_by_field.setdefault("deprel", task_by_field.pop(RELATION))
    fields = {field: format_column(name) for field, name in task_by_field.items()}
    attributes = {
        re.sub(r"[\s|=]", "_", name): [text.replace("|", r"\p") for text in format_column(name)]
        for name in predictions.column_names
        if name not in task_by_field.values() and (name in plan.tasks or _is_label_column(name, plan.tasks))
    }
    return fields, attributes


def _is_label_column(name: str, tasks: Mapping[str, Task]) -> bool:
    """Return whether `name` has the form task[column], without the suffix of a class or an interval."""
    return name.partition("[")[0] in tasks and name.endswith("]") and "]:" not in name


def _find_field(task: Task) -> str | None:
    """Return the CoNLL-U field that `task` predicts, judging by its loss, its label and then its name."""
    if get_loss(task.options.loss).decodes_tree:
        return "head"
    names = map(normalize_name, (task.label, task.name))
    return next((name for name in names if name in (*_PREDICTABLE_FIELDS, RELATION)), None)


def _sanitize_fields(texts: Iterable[str | None]) -> list[str]:
    """Collapse the whitespace in `texts`, since a tab or a line break would start another field or word."""
    return [" ".join((text or "").split()) or BLANK for text in texts]


def _build_entries(plan: Plan, tables: Sequence[Table]) -> tuple[np.ndarray, list[str]]:
    """Return the rows of `tables` in sentence order, and for each the entry that the CoNLL-U reader would keep."""
    key_columns, order_columns, word_column = _find_sentence_columns(plan, tables[0])

    def read_texts(column: str) -> list[str]:
        return [text for table in tables for text in table.get_column(column).to_strings()]

    sentence_ids = pd.Series(map(" ".join, zip(*map(read_texts, key_columns), strict=True)), dtype=object)
    sentence_codes = pd.factorize(sentence_ids)[0]
    times = [np.concatenate([table.read_times(column, None) for table in tables]) for column in reversed(order_columns)]
    rows = np.lexsort([*times, sentence_codes])
    words = _sanitize_fields(read_texts(word_column))
    field_columns = [RELATION if name == "deprel" and name not in tables[0] else name for name in FIELDS[2:]]
    fields = [
        _sanitize_fields(read_texts(name)) if name in tables[0] else [BLANK] * len(rows) for name in field_columns
    ]

    entries = []
    for _, group in groupby(rows, sentence_codes.__getitem__):
        sentence_rows = list(group)
        lines = [
            "\t".join([str(position), words[row], *(values[row] for values in fields)])
            for position, row in enumerate(sentence_rows, 1)
        ]
        sentence_id = _sanitize_fields([sentence_ids[sentence_rows[0]]])[0].replace(" ", "-")
        lines[0] = f"# sent_id = {sentence_id}\n# text = {' '.join(words[row] for row in sentence_rows)}\n{lines[0]}"
        lines[-1] += "\n"
        entries += lines
    return rows, entries


def _find_sentence_columns(plan: Plan, table: Table) -> tuple[Sequence[str], Sequence[str], str]:
    """Return the columns that identify a row's sentence, those that order it there, and the one with its word.

    A pointer's context takes precedence, since heads are positions within it.
    """
    pointers = [task for task in plan.tasks.values() if is_pointer(task)]
    nodes = [*pointers, *(node for node in plan.nodes.values() if not isinstance(node, Input))]
    contexts = [node.options.context.columns for node in nodes if node.options.context and not node.options.per]
    key_columns = contexts[0] if contexts else (SENTENCE,)
    default_order = (POSITION,) if POSITION in table and not contexts else ()
    order_columns = plan.data.options.order or default_order
    sources = (source for node in plan.inputs.values() for source in node.sources)
    word_column = next((source.column for source in sources if isinstance(source, Word)), WORD)
    for name in *key_columns, *order_columns, word_column:
        if name not in table:
            message = f'CoNLL-U needs words in sentences, and {table.name} has no column "{name}"'
            raise make_error(message, hint="add that column, or write the predictions to a .csv file")
    return key_columns, order_columns, word_column
