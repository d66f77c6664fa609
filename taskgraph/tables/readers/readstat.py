"""Reads SPSS, Stata and SAS files. ReadStat turns the codes that a file declares as missing into blanks."""

import io
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from taskgraph.diagnostics import SpecError, make_error
from taskgraph.tables.column_names import PatternSet, append_code, fold_width, normalize_whitespace
from taskgraph.tables.columns import ArrowArray, RowLocations, cast_to_text
from taskgraph.tables.file_access import read_bytes
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.readers.date_formats import decode_dates, find_date_encoding
from taskgraph.tables.readers.typed import build_typed_table, to_arrow_array
from taskgraph.tables.size_limits import check_column_count, check_memory

# By the first bytes of a file: the program, and the name of pyreadstat's function.
_READERS = {
    b"$FL2": ("SPSS", "read_sav"),
    b"$FL3": ("SPSS", "read_sav"),
    b"<stata_dta>": ("Stata", "read_dta"),
    **{bytes([version, byte_order, 1]): ("Stata", "read_dta") for version in range(104, 116) for byte_order in (1, 2)},
    bytes(12) + b"\xc2\xea\x81\x60": ("SAS", "read_sas7bdat"),
    b"HEADER RECORD*******LIB": ("SAS", "read_xport"),
}
READSTAT_SIGNATURES = tuple(_READERS)
PORTABLE_HEADER_BYTES = 512  # A banner and a character table of 456 bytes, the signature, and their line ends.
BYTES_PER_CELL = 32  # pyreadstat returns Python objects.


def is_spss_portable(data: bytes, suffix: str = "") -> bool:
    """Return whether `data` starts as an SPSS portable file does. Its `suffix` does not matter."""
    header = data[:PORTABLE_HEADER_BYTES].translate(None, b"\r\n")
    return b"0123456789ABCDEF" in header and b"SPSSPORT" in header


def is_readstat_file(data: bytes) -> bool:
    """Return whether `data` is a file of SPSS, Stata or SAS."""
    return data.startswith(READSTAT_SIGNATURES) or is_spss_portable(data)


def read_readstat_file(data: bytes, file_name: str, path: Path, context: ReadContext) -> RawTable:
    """Read `data`, the content of the file `path`. Cells keep their codes, and each column carries its value labels."""
    matching_readers = (reader for signature, reader in _READERS.items() if data.startswith(signature))
    program, function_name = next(matching_readers, ("SPSS", "read_por"))
    values_by_column, metadata, labels_by_column = _read_in_subprocess(
        data, program, function_name, file_name, path, context
    )
    arrays = [
        (name, _convert_column(name, values, metadata, program, context)) for name, values in values_by_column.items()
    ]
    row_count = len(arrays[0][1]) if arrays else 0
    locations = RowLocations.from_file("row", file_name, np.arange(row_count) + 1)
    table = build_typed_table(file_name, arrays, locations, context)
    code_columns = PatternSet(context.options.codes)
    value_labels = {
        normalize_whitespace(name): _normalize_labels(labels)
        for name, labels in labels_by_column.items()
        if name not in code_columns
    }
    columns = [replace(column, value_labels=value_labels.get(column.name)) for column in table.columns]
    return replace(table, columns=columns)


def _read_in_subprocess(
    data: bytes, program: str, function_name: str, file_name: str, path: Path, context: ReadContext
) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    """Call pyreadstat's `function_name` on `data`. Return the values by column, the metadata and the value labels.

    ReadStat crashes on some damaged files, so it runs in a subprocess, which prints no stack trace.
    """
    import pyreadstat
    from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

    # A portable file declares its own character table.
    encoding_option = {} if function_name == "read_por" else {"encoding": context.options.encoding}
    try:
        with ProcessPoolExecutor(1, env={"PYTHONFAULTHANDLER": ""}) as executor:

            def call_reader(name: str, content: bytes, **options: bool) -> Any:
                reader = partial(getattr(pyreadstat, name), output_format="dict", **encoding_option)
                return executor.submit(reader, io.BytesIO(content), **options).result()

            _, metadata = call_reader(function_name, data, metadataonly=True)
            check_column_count(metadata.number_columns, file_name, context.span)
            cell_count = (metadata.number_rows or 0) * metadata.number_columns
            check_memory(BYTES_PER_CELL * cell_count, file_name, context.span, "save it as Parquet")
            values_by_column, metadata = call_reader(function_name, data, disable_datetime_conversion=True)
            labels_by_column = metadata.variable_value_labels
            if program == "SAS" and (catalog_path := _find_sas_catalog(path)):
                catalog_data, _ = read_bytes(catalog_path, context.span)
                _, catalog = call_reader("read_sas7bcat", catalog_data)
                labels_by_column = {
                    name: catalog.value_labels.get(format_name, {})
                    for name, format_name in metadata.variable_to_label.items()
                }
                context.log.add_file(catalog_path)
    except SpecError:
        raise
    except Exception as error:  # pyreadstat raises exceptions of many types.
        reason = "it is damaged" if isinstance(error, BrokenProcessPool) else error
        hint = 'save it again; if its text encoding is the cause, name it: encoding = "windows-1252"'
        raise make_error(f"cannot read {file_name} as a file of {program}: {reason}", context.span, hint) from None
    return values_by_column, metadata, labels_by_column


def _convert_column(name: str, values: Any, metadata: Any, program: str, context: ReadContext) -> ArrowArray:
    """Convert the `values` of the column `name` by the type and display format in pyreadstat's `metadata`."""
    cells = to_arrow_array(values)
    storage_type = metadata.readstat_variable_types[name]
    encoding = find_date_encoding(program, metadata.original_variable_types[name])
    if encoding and storage_type != "string":
        # A saved run may have been trained on a date's stored number. To order rows, that serves as well as the date.
        needs_numbers = context.keeps_blank_rows and not context.is_read_as_text(name) and encoding.kind != "duration"
        if not needs_numbers:
            return decode_dates(cells.cast(pa.float64()), program, encoding)
    # Stata's default type is single precision, in which 5.1 is 5.1 and not 5.0999999.
    return cells.cast(pa.float32()) if storage_type == "float" and cells.type == pa.float64() else cells


def _find_sas_catalog(path: Path) -> Path | None:
    """Return the catalog next to `path`, the separate file in which SAS keeps value labels."""
    candidates = (path.with_name(f"{stem}.sas7bcat") for stem in (path.name.partition(".")[0], "formats"))
    return next(filter(Path.is_file, candidates), None)


def _normalize_labels(labels: Mapping[Any, str]) -> dict[str, str]:
    """Key `labels` by each code as a cell spells it. A label that several codes share gets each code appended."""
    numeric_labels = {code: label for code, label in labels.items() if not isinstance(code, str)}
    numeric_codes = cast_to_text(pa.array(list(numeric_labels), pa.float64())).to_pylist()
    raw_labels = {code.strip(): label for code, label in labels.items() if isinstance(code, str)}
    raw_labels |= zip(numeric_codes, numeric_labels.values(), strict=True)
    label_by_code = {code: normalize_whitespace(label) for code, label in raw_labels.items() if code and label.strip()}
    code_counts = Counter(map(fold_width, label_by_code.values()))
    return {
        code: append_code(label, code) if code_counts[fold_width(label)] > 1 else label
        for code, label in label_by_code.items()
    }
