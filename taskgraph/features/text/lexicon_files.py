"""Reads the file of a `lexicon`: LIWC's .dic or .dicx format, or a table of words and their scores."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from taskgraph.diagnostics import Span, make_error
from taskgraph.features.text.tokenizers import FORMAT_1, Tokenizer
from taskgraph.graph.options.read_options import ReadOptions
from taskgraph.graph.options.source_options import Lexicon
from taskgraph.tables import type_inference
from taskgraph.tables.column_names import normalize_whitespace
from taskgraph.tables.columns import Column
from taskgraph.tables.file_access import find_files, read_bytes, to_utf8
from taskgraph.tables.file_sets import read_file_set
from taskgraph.tables.raw_table import RawTable, ReadContext, ReadLog

_DIC_HINT = "a .dic file has a line with %, a number and a name for each category, another %, then the words"
_DICX_HINT = "a .dicx file has a header, then a row for each word, with an X or a weight under each of its categories"
_SKIPPED_HINT = "words, stems and phrases are matched; smileys and entries with (context) are not"
_UNSUPPORTED_ENTRY = re.compile(r"\(|\*\S")
_CATEGORY = re.compile(r"(\d+)\s+(\S.*)")
_CONDITION = re.compile(r"\s(?:<[^>]*>|\([\d\s]*\))\s*\d+(?:/(\d+))?")  # <of>131/125: if "of" follows 131, else 125
_ENTRY = re.compile(r"(\S.*?)((?:[\s,]+\d+)*+)[\s,]*")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")


@dataclass(frozen=True)
class Dictionary:
    """The `entries` of a lexicon, each a tuple of words or stems, and their `scores` under each of `names`."""

    entries: list[tuple[str, ...]]
    names: list[str]
    scores: np.ndarray  # (entry, name)
    is_categorical: bool  # whether a score is the weight with which an entry counts for a category


def read_dictionary(options: Lexicon, tokenizer: Tokenizer, directory: Path, log: ReadLog) -> Dictionary:
    """Read the file that `options` name, relative to `directory`. Record its digest and any warnings in `log`."""
    span = options.get_span("file")
    path = find_files(directory / options.file, span)[0]
    context = ReadContext(ReadOptions(sheet=options.sheet), span, ReadLog(), lambda _: False)
    log.add_file(path)
    data, file_name = read_bytes(path, span, options.sheet)
    suffix = Path(file_name).suffix.lower()
    text = "" if suffix in _TABLE_SUFFIXES else to_utf8(data, file_name, context).decode()
    if suffix == ".dic" or text.lstrip().startswith("%"):
        dictionary = _parse_dic(text, file_name, tokenizer, span, log)
    elif suffix == ".dicx" and tokenizer is not FORMAT_1:  # runs of format 1 read it as a table of words
        raw_table = read_file_set(path, None, replace(context, is_read_as_text=lambda _: True))
        dictionary = _parse_dicx(raw_table, tokenizer, span, log)
    else:
        dictionary = _parse_word_table(read_file_set(path, None, context), tokenizer, span, log)
    for warning in context.log.warnings:  # their hints name options that `lexicon` does not have
        log.warn(warning.message, span, "save it as UTF-8; a table of words has a header, then a full row for each")
    return dictionary


def _parse_dic(text: str, file_name: str, tokenizer: Tokenizer, span: Span | None, log: ReadLog) -> Dictionary:
    """Parse LIWC's .dic format: numbered categories between two lines of %, then entries with their numbers."""
    lines = [(number, normalize_whitespace(line)) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    delimiters = [index for index, (_, line) in enumerate(lines) if line == "%"]
    if len(delimiters) < 2:
        raise make_error(f"{file_name} is not a LIWC-format dictionary", span, _DIC_HINT)

    category_names: dict[int, str] = {}
    for line_number, line in lines[delimiters[0] + 1 : delimiters[1]]:
        category = _CATEGORY.fullmatch(line)
        if not category:
            raise make_error(f"line {line_number} of {file_name} is not a category", span, _DIC_HINT)
        category_names[int(category[1])] = category[2].split(" (")[0]
    index_by_code = {code: index for index, code in enumerate(category_names)}

    categories_by_entry: dict[tuple[str, ...], set[int]] = {}
    skipped_lines = []
    for line_number, line in lines[delimiters[1] + 1 :]:
        entry, codes = _parse_dic_entry(line, tokenizer)
        if not (entry and codes):
            skipped_lines.append(line_number)
        elif unknown := [code for code in codes if code not in index_by_code]:
            message = f"line {line_number} of {file_name} uses the category {unknown[0]}, which the file does not list"
            raise make_error(message, span, "list it between the two % lines, or take it off the word")
        else:
            categories_by_entry.setdefault(entry, set()).update(index_by_code[code] for code in codes)
    if not categories_by_entry:
        raise make_error(f"{file_name} has no words", span, _DIC_HINT)
    if skipped_lines:
        message = f"{len(skipped_lines)} of the entries of {file_name} are left out, first line {skipped_lines[0]}"
        log.warn(message, span, _SKIPPED_HINT)

    scores = np.zeros((len(categories_by_entry), len(category_names)), bool)
    for row, category_indices in enumerate(categories_by_entry.values()):
        scores[row, list(category_indices)] = True
    return Dictionary(list(categories_by_entry), list(category_names.values()), scores, is_categorical=True)


def _parse_dic_entry(line: str, tokenizer: Tokenizer) -> tuple[tuple[str, ...], list[int]]:
    """Return the words and the category codes on `line`. An unsupported entry has no words."""
    match = _ENTRY.fullmatch(_CONDITION.sub(r" \1", line))
    if not match or "(" in match[1]:
        return (), []
    return tokenizer.split_entry(match[1]), [int(code) for code in re.findall(r"\d+", match[2])]


def _parse_dicx(raw_table: RawTable, tokenizer: Tokenizer, span: Span | None, log: ReadLog) -> Dictionary:
    """Parse LIWC-22's table: a column of entries, then a column for each category."""
    columns = [column for column in raw_table.columns if not column.is_metadata] or raw_table.columns
    term_column, *category_columns = sorted(columns, key=lambda column: column.name.lower() != "dicterm")
    terms = term_column.to_strings()
    entries = [() if _UNSUPPORTED_ENTRY.search(term) else tokenizer.split_entry(term) for term in terms]
    if not (category_columns and any(entries)):
        raise make_error(f"{raw_table.name} has no {'words' if category_columns else 'categories'}", span, _DICX_HINT)
    if skipped_rows := [row for row, term in enumerate(terms) if term and not entries[row]]:
        location = raw_table.locations[skipped_rows[0]]
        message = f"{len(skipped_rows)} of the entries of {raw_table.name} are left out, first {location}"
        log.warn(message, span, _SKIPPED_HINT)
    weights = pd.DataFrame({column.name: _parse_weights(column, span) for column in category_columns})
    weights = weights.groupby([" ".join(entry) or None for entry in entries]).mean().fillna(0)
    return _build_dictionary(weights, is_categorical=True)


def _parse_weights(column: Column, span: Span | None) -> np.ndarray:
    """Return the numbers in `column`, with 1 for an X and NaN for a blank."""
    spellings, codes = column.distinct
    is_marked = np.isin(spellings.to_pylist(), ["X", "x"])
    is_invalid = column.parsed_numbers.is_text & ~is_marked
    if is_invalid.any():
        cell, location = column.describe_first_flagged(is_invalid)
        message = f'"{cell}" is neither an X nor a weight: {location}, column "{column.name}"'
        raise make_error(message, span, _DICX_HINT)
    return np.where(is_marked, 1, column.parsed_numbers.values)[codes]


def _parse_word_table(raw_table: RawTable, tokenizer: Tokenizer, span: Span | None, log: ReadLog) -> Dictionary:
    """Take the first column of words as the entries, and every numeric column as a score."""
    columns = [column for column in raw_table.columns if not column.is_metadata or column.is_text]
    word_column = next((column for column in columns if column.is_text and column.parsed_numbers.is_text.any()), None)
    score_columns = [
        column
        for column in columns
        if column is not word_column and type_inference.infer_column_type(column, span, log) == "numbers"
    ]
    if word_column is None or not score_columns:
        message = f"{raw_table.name} needs a column of words and at least one of numbers"
        raise make_error(message, span, "write a row for each word, such as: happy, 2.8, 2.1")
    entries = [tokenizer.split_entry(word) for word in word_column.to_strings()]
    rows = [row for row, entry in enumerate(entries) if entry]
    frame = pd.DataFrame({column.name: type_inference.read_numbers(column, span)[rows] for column in score_columns})
    scores = frame.groupby([" ".join(entries[row]) for row in rows]).mean()
    if len(scores) < len(frame):
        message = f"{len(frame) - len(scores):,} of the rows of {raw_table.name} repeat a word; its scores are averaged"
        log.warn(message, span, "give each word one row, and each score a column")
    return _build_dictionary(scores, is_categorical=False)


def _build_dictionary(scores: pd.DataFrame, is_categorical: bool) -> Dictionary:
    """Build a dictionary from `scores`, whose index has each entry's words joined by spaces."""
    entries = [tuple(entry.split()) for entry in scores.index]
    return Dictionary(entries, scores.columns.tolist(), scores.to_numpy(), is_categorical)
