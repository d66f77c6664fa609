"""Computes one `column` statement of a spec. A new cell depends on no other row, so prediction gives the same."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import format_list, make_error
from taskgraph.graph.options.column_options import Combine, Extract, Labels, Recode
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import DerivedColumn
from taskgraph.tables.categories import CategoryLookup
from taskgraph.tables.column_names import normalize_column_name, strip_code
from taskgraph.tables.columns import TEXT_TYPE, Column
from taskgraph.tables.number_parsing import is_blank, is_number
from taskgraph.tables.raw_table import ReadLog
from taskgraph.tables.size_limits import MAX_LABELS, check_memory

_WILDCARD_REGEXES = {"**": ".*", "*": ".*?", "?": ".", "{": "(?P<kept>", "}": ")"}
_LIST_ITEM = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|([^,\s][^,]*+)""")


def derive_columns(definition: DerivedColumn, sources: Sequence[Column], log: ReadLog) -> list[Column]:
    """Compute `definition` from its `sources`. `labels` gives one column for each label, and any other function one."""
    name = definition.name
    function = definition.function
    match function:
        case Extract():
            return [_extract_column(name, function, sources[0])]
        case Recode():
            return [_recode_column(name, function, sources[0], log)]
        case Labels():
            return _build_label_columns(name, function, sources[0])
        case Combine():
            return [_combine_columns(name, function, sources)]
    return [replace(sources[0], name=name, aliases=(), is_metadata=False)]


def _expand_to_rows(values: pa.Array, source: Column, name: str, function: Extract | Recode) -> pa.Array:
    """Return a value for each row of the column `name`, given `values` for each distinct cell of `source`."""
    codes = source.distinct[1]
    byte_count = pc.binary_length(values).fill_null(0).to_numpy()[codes].sum()
    check_memory(int(byte_count), f'the column "{name}"', function.get_span(), "use shorter values")
    return values.take(codes)


def _extract_column(name: str, function: Extract, source: Column) -> Column:
    """Return the part of each cell of `source` that the braces in `function.pattern` match.

    Arrow matches with RE2, which never backtracks, so no pattern is slow.
    """
    tokens = re.findall(r"\*\*|.", unicodedata.normalize("NFC", function.pattern))
    regex = "".join(_WILDCARD_REGEXES.get(token) or rf"\x{{{ord(token):x}}}" for token in tokens)
    spellings = pc.utf8_normalize(source.distinct[0], "NFC")
    matches = pc.extract_regex(spellings, f"(?s)^{regex}$")
    is_unmatched = matches.is_null().to_numpy(zero_copy_only=False)
    is_unmatched[is_unmatched] = [not is_blank(cell) for cell in spellings.filter(is_unmatched).to_pylist()]
    if is_unmatched.any():
        cell, location = source.describe_first_flagged(is_unmatched)
        pattern = format_spec_value(function.pattern)
        message = f'"{cell}" in the column "{source.name}" ({location}) does not fit the pattern {pattern}'
        hint = "a pattern covers the whole cell, in its letter case; * is any text"
        raise make_error(message, function.get_span("pattern"), hint)
    cells = _expand_to_rows(matches.flatten()[0].cast(TEXT_TYPE), source, name, function)
    return Column(name, cells, source.locations, source.decimal)


def _recode_column(name: str, function: Recode, source: Column, log: ReadLog) -> Column:
    """Replace the cells of `source` by `function.pairs`, in which an old value may be a code or its value label.

    `function.others` does not replace blanks, however they are spelled.
    """
    old_values = [old_value for pair in function.pairs for old_value in pair[:-1]]
    new_values = [pair[-1] for pair in function.pairs for _ in pair[:-1]]
    lookup = CategoryLookup(old_values)
    mark = source.decimal if source.is_text and source.decimal else "."
    labels = source.value_labels or {}
    keeps_codes = any(map(is_number, new_values))
    new_cells = []
    used_indices = set()
    unlisted_cells = []
    for cell in source.distinct[0].to_pylist():
        index = _find_old_value(cell, labels.get(cell), lookup)
        new_value = None
        if index is not None:
            used_indices.add(index)
            new_value = new_values[index]
        elif not is_blank(cell):
            unlisted_cells.append(cell)
            new_value = function.others
        if new_value is None:
            new_cells.append(cell if keeps_codes else labels.get(cell, cell))
        else:
            new_cells.append(new_value.replace(".", mark) if is_number(new_value) else new_value)

    unused_values = [value for index, value in enumerate(old_values) if value and index not in used_indices]
    if unlisted_cells and unused_values:
        message = f'no row has {format_list(map(format_spec_value, unused_values), 5)} in "{source.name}"'
        hint = f"check the spelling; the column also holds {format_list(map(format_spec_value, unlisted_cells), 5)}"
        log.warn(message, function.get_span("pairs"), hint)
    cells = _expand_to_rows(pa.array(new_cells, TEXT_TYPE), source, name, function)
    return Column(name, cells, source.locations, mark)


def _find_old_value(cell: str, value_label: str | None, lookup: CategoryLookup) -> int | None:
    """Return the index in `lookup` of `cell`, or else of its `value_label`, or else of "" if it is blank."""
    spellings = [cell]
    if value_label is not None:
        spellings += [value_label, strip_code(value_label, cell)]
    if is_blank(cell):
        spellings.append("")
    return next((index for index in map(lookup.find, spellings) if index is not None), None)


def _build_label_columns(name: str, function: Labels, source: Column) -> list[Column]:
    """Return an indicator column `<name>_<label>` for each label that the cells of `source` list."""
    spellings, codes = source.distinct
    cells = spellings.to_pylist()
    cell_indices_by_label: dict[str, list[int]] = {normalize_column_name(value): [] for value in function.values}
    for index, cell in enumerate(cells):
        text = strip_code((source.value_labels or {}).get(cell, cell), cell)
        for label in filter(None, map(normalize_column_name, _split_labels(text, function.separator))):
            if label in cell_indices_by_label or not (function.values or _is_unanswered(label)):
                cell_indices_by_label.setdefault(label, []).append(index)
    label_count = len(cell_indices_by_label)
    if not 0 < label_count <= MAX_LABELS:
        message = f'"{source.name}" holds {label_count:,} different labels; the limit is from 1 to {MAX_LABELS:,}'
        hint = f"set `separator`, or list those to keep: labels({format_spec_value(source.name)}, a, b)"
        raise make_error(message, function.get_span(), hint)
    check_memory(label_count * len(codes), f'the labels of "{source.name}"', function.get_span(), "list those to keep")

    is_unknown = np.array([function.blank == "unknown" and _is_unanswered(cell) for cell in cells], bool)
    labels = list(cell_indices_by_label) if function.values else sorted(cell_indices_by_label)
    columns = []
    for label in labels:
        indicators = np.zeros(len(cells), np.int8)
        indicators[cell_indices_by_label[label]] = 1
        array = pa.array(indicators, mask=is_unknown & (indicators == 0))
        columns.append(Column(f"{name}_{label}", array.take(codes), source.locations))
    return columns


def _is_unanswered(cell: str) -> bool:
    """Return whether `cell` is blank. `None` is not: it answers that no other label applies."""
    return is_blank(cell) and cell.lower() != "none"


def _split_labels(cell: str, separator: str | None) -> list[str]:
    """Split `cell` at `separator`. Without one, parse a JSON or Python list, or split at `,`, `;` and `|`."""
    if separator:
        return cell.split(separator)
    if cell.startswith("[") and cell.endswith("]"):
        return [re.sub(r"\\(.)", r"\1", "".join(groups)) for groups in _LIST_ITEM.findall(cell[1:-1])]
    return re.split("[,;|]", cell)


def _combine_columns(name: str, function: Combine, sources: Sequence[Column]) -> Column:
    """Join the cells of `sources` with `function.separator`. A row with any blank cell is blank."""
    encoded_sources = [source.distinct for source in sources]
    byte_count = sum(pc.binary_length(spellings).to_numpy()[codes].sum() for spellings, codes in encoded_sources)
    byte_count += len(function.separator) * len(sources) * len(sources[0].locations)
    check_memory(int(byte_count), f'the column "{name}"', function.get_span(), "combine fewer columns")
    texts = (spellings.take(codes) for spellings, codes in encoded_sources)
    nullable_texts = (pc.if_else(pc.equal(text, ""), None, text) for text in texts)
    cells = pc.binary_join_element_wise(*nullable_texts, pa.scalar(function.separator, TEXT_TYPE))
    return Column(name, cells, sources[0].locations, is_nominal=True)
