"""Reads CoNLL-U, the format of Universal Dependencies. Multi-word tokens and empty nodes get no row."""

import re
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import make_error
from taskgraph.tables.columns import TEXT_TYPE, Column, RowLocations, cast_to_floats
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.readers.sentences import POSITION, WORD, SentenceCollector, format_field_count

SUFFIX = ".conllu"
FIELDS = (POSITION, WORD, "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
RELATION = "relation"  # `deprel` without its subtype
LINES = "conllu_lines"  # for `predict`: each word's line as it was written, with the other lines around it
BLANK = "_"
_METADATA_FIELDS = ("deprel", "deps", "misc")  # They repeat `head` and `relation`, or are free-form.
_OPTIONAL_FIELDS = ("xpos", "feats", "misc")  # An annotated word may have none, so `_` is a class.
_FIRST_WORD = re.compile(
    rb"(?:\s|#[^\n]*+)*+(?:1|1-\d+|0\.1)(?:\t[^\t\n]*+){5}\t(?:_|\d+)\t[^\t\n]*+\t(?:_|[\d.]+:[^\t\n]*+)\t"
)
_NON_WORD_ID = re.compile(r"\d+[-.]\d+")  # of a multi-word token or an empty node


def is_conllu(text: bytes, suffix: str) -> bool:
    """Return whether the extension `suffix`, or the first word of `text`, is that of a CoNLL-U file."""
    return suffix == SUFFIX or bool(_FIRST_WORD.match(text))


def read_conllu(data: bytes, file_name: str, context: ReadContext) -> RawTable:
    """Read the CoNLL-U file in `data` as a table with one row for each word."""
    lines = [line.strip(" \t") for line in data.decode().split("\n")]
    sentences = _collect_sentences(lines, file_name, context)
    locations = sentences.locations
    raw_fields = dict(zip(FIELDS, sentences.get_field_arrays(), strict=True))
    fields = {name: pc.if_else(pc.equal(cells, BLANK), None, cells) for name, cells in raw_fields.items()}
    fields[WORD] = raw_fields[WORD]
    fields["lemma"] = pc.if_else(pc.equal(raw_fields[WORD], BLANK), raw_fields["lemma"], fields["lemma"])
    for name in _OPTIONAL_FIELDS:
        is_annotated = _find_annotated_words(fields[name], fields["upos"], sentences)
        fields[name] = pc.if_else(is_annotated, raw_fields[name], None)
    fields[RELATION] = pc.replace_substring_regex(fields["deprel"], ":.*", "")
    columns = [
        _parse_heads(fields[name], sentences, locations)
        if name == "head"
        else Column(name, fields[name], locations, is_nominal=True, is_metadata=name in _METADATA_FIELDS)
        for name in (*FIELDS[1:7], RELATION, *FIELDS[7:])
    ]
    if context.keeps_blank_rows:
        columns.append(Column(LINES, _split_by_word(lines, sentences.line_numbers), locations, is_metadata=True))
    return sentences.build_table(columns, locations)


def _split_by_word(lines: list[str], word_line_numbers: list[int]) -> pa.Array:
    """Return one block of `lines` for each word. A block ends with its word, and the last with the end of the file."""
    boundaries = [0, *word_line_numbers[:-1], len(lines)]
    blocks = ["\n".join(lines[start:end]) for start, end in pairwise(boundaries)]
    blocks[0] = blocks[0].lstrip("\n")
    blocks[-1] = blocks[-1].rstrip("\n") + "\n"
    return pa.array(blocks, TEXT_TYPE)


def _find_annotated_words(field: pa.Array, upos: pa.Array, sentences: SentenceCollector) -> np.ndarray:
    """Return a mask of the words whose `field` is annotated, if only as empty. Both columns have null for `_`.

    The field is unannotated in a file that never fills it, and in a sentence that fills neither it nor `upos`.
    """
    has_value = field.is_valid().to_numpy(zero_copy_only=False)
    has_upos = upos.is_valid().to_numpy(zero_copy_only=False)
    sentence_indices = np.cumsum(np.array(sentences.positions) == 1)
    return has_value.any() & (np.bincount(sentence_indices, has_value | has_upos)[sentence_indices] > 0)


def _collect_sentences(lines: list[str], file_name: str, context: ReadContext) -> SentenceCollector:
    """Parse `lines` into words, comments and boundaries. Raise for a wrong number of fields or a wrong ID."""
    sentences = SentenceCollector(file_name, context)
    for line_number, line in enumerate(lines, 1):
        if not line:
            sentences.end_sentence()
            continue
        if line.startswith("#"):
            sentences.add_comment(line)
            continue
        fields = line.split("\t")
        if len(fields) != len(FIELDS):
            message = f"line {line_number} of {file_name} has {format_field_count(len(fields))}, and CoNLL-U has 10"
            hint = "put tabs between the fields, _ in an empty one, and # before a comment"
            raise make_error(message, context.span, hint)
        expected_id = str(sentences.sentence_length + 1)
        if fields[0] == expected_id:
            sentences.add_word(line_number, fields)
        elif not _NON_WORD_ID.fullmatch(fields[0]):
            message = f'line {line_number} of {file_name} has the ID "{fields[0][:20]}", expected {expected_id}'
            hint = "words count from 1 in each sentence, and a blank line ends a sentence"
            raise make_error(message, context.span, hint)
    return sentences


def _parse_heads(cells: pa.Array, sentences: SentenceCollector, locations: RowLocations) -> Column:
    """Return `cells` as the integer column `head`. Raise for a head that is outside its sentence."""
    is_integer = pc.match_substring_regex(cells, r"^\d{1,9}$").fill_null(True)
    heads = pc.if_else(is_integer, cells, "-1").cast(pa.int64())
    sentence_indices = np.cumsum(np.array(sentences.positions) == 1)
    sentence_lengths = np.bincount(sentence_indices)[sentence_indices]
    values = cast_to_floats(heads)
    is_invalid = (values < 0) | (values > sentence_lengths)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        message = f'the head "{cells[row].as_py()[:20]}" at {locations[row]} is not a word of its sentence'
        hint = f"write a position from 1 to {sentence_lengths[row]}, 0 for the root, or _"
        raise make_error(message, sentences.context.span, hint)
    return Column("head", heads, locations)
