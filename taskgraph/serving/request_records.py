"""Validate the records in a request's body, and convert them to a table."""

import base64
import binascii
import codecs
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NotRequired, TypedDict, override

import numpy as np
import pyarrow as pa
from pydantic import (
    Field,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import ErrorDetails

from taskgraph.diagnostics import (
    Diagnostic,
    Span,
    SpecError,
    find_closest_name,
    make_error,
    make_limit_error,
)
from taskgraph.inference.ensemble import Ensemble
from taskgraph.serving.field_specs import build_field_specs, replace_derived_fields
from taskgraph.tables.column_names import PatternSet
from taskgraph.tables.columns import RowLocations
from taskgraph.tables.media_paths import MediaFile, MediaModality
from taskgraph.tables.raw_table import ReadContext, ReadLog, mask_missing_values
from taskgraph.tables.readers.typed import build_typed_table, to_arrow_array
from taskgraph.tables.reshape import Reshaper, find_required_columns, with_known_labels
from taskgraph.tables.table import Table

REQUEST_NAME = "the request"
MAX_ERROR_COUNT = 20
MAX_SUGGESTION_KEYS = 1000  # keys of a record that are searched for a misspelled name
_BODY_HINT = 'send a list with one record for each row, such as [{"age": 61, "sex": "female"}]'


class InvalidJsonError(SpecError):
    """The body of a request is not JSON."""


class RecordReader:
    """Reads requests of up to `max_rows` records for `ensemble`, with the true labels of the `given` tasks."""

    def __init__(self, ensemble: Ensemble, given: Sequence[str], max_rows: int) -> None:
        model_fields = build_field_specs(ensemble, given)
        derivable = [name for name, field in model_fields.items() if field.is_derivable]
        derived_columns = with_known_labels(find_required_columns(ensemble.plan.data.columns, derivable), derivable)
        self.field_specs = replace_derived_fields(model_fields, derived_columns)
        self.max_rows = max_rows
        self._data = replace(ensemble.plan.data, columns=derived_columns)
        self._conventions = ensemble.conventions
        self._text_fields = {name: field for name, field in self.field_specs.items() if field.kind != "number"}
        self._text_columns = PatternSet(self._text_fields)
        self._numeric_type = pa.struct(
            {name: pa.float64() for name in self.field_specs if name not in self._text_fields}
        )
        annotations = {
            name: field.type if field.required else NotRequired[field.type] for name, field in self.field_specs.items()
        }
        record_type = TypedDict("Record", annotations)  # type: ignore[misc]
        body_type = Annotated[list[record_type], Field(max_length=max_rows, fail_fast=True)]
        self._validator: TypeAdapter[Any] = TypeAdapter(body_type)

    @property
    def example(self) -> list[dict[str, object]]:
        """A valid body with one record."""
        return [{name: field.example for name, field in self.field_specs.items()}]

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON schema of a body."""
        record_schema = self._validator.json_schema()["$defs"]["Record"]
        return {"type": "array", "items": record_schema, "maxItems": self.max_rows}

    def parse(self, body: bytes) -> list[dict[str, Any]]:
        """Return the records in the JSON `body`, with only the keys that the model reads, or raise `SpecError`."""
        try:
            return self._validator.validate_json(body.removeprefix(codecs.BOM_UTF8))  # Windows programs write a BOM
        except ValidationError as error:
            # A union fails once for each of its types, so one error is kept for each record and key.
            errors = {details["loc"][:2]: details for details in error.errors()}
        match errors.get(()):
            case None:
                raise SpecError(*map(self._to_diagnostic, list(errors.values())[:MAX_ERROR_COUNT]))
            case {"type": "json_invalid", "ctx": {"error": reason}}:
                raise InvalidJsonError(Diagnostic(f"{REQUEST_NAME} is not JSON: {reason}", hint=_BODY_HINT))
            case {"type": "too_long"}:
                message = f"{REQUEST_NAME} has more than the limit of {self.max_rows:,} records"
                hint = "send them in parts, or start the server with a higher --max-rows"
                raise make_limit_error(message, None, hint)
        raise make_error(f"{REQUEST_NAME} is not a list", hint=_BODY_HINT)

    @contextmanager
    def open_table(self, records: Sequence[Mapping[str, Any]]) -> Iterator[Table]:
        """Yield the parsed `records` as a table, whose media files exist until the context exits."""
        locations = RowLocations.from_file("record", REQUEST_NAME, np.arange(len(records)) + 1)
        numbers = pa.array(records, self._numeric_type)  # several times faster than a list for each column
        columns = list(zip(self._numeric_type.names, numbers.flatten(), strict=True))
        file_contents = {}
        for name, field in self._text_fields.items():
            values = [record.get(name) for record in records]
            if field.kind == "file":
                file_contents[name] = [_decode_base64(value, name, locations[row]) for row, value in enumerate(values)]
                values = [name if content else None for content in file_contents[name]]  # the file's name in messages
            if field.required or any(value is not None for value in values):
                columns.append((name, to_arrow_array(values)))
        log = ReadLog(True, self._conventions)
        context = ReadContext(self._data.options, None, log, self._text_columns.__contains__, keeps_blank_rows=True)
        raw_table = mask_missing_values(build_typed_table(REQUEST_NAME, columns, locations, context), context)
        if self._data.columns:
            raw_table = Reshaper(self._data, (), log, is_prediction=True).finish(raw_table)
        with ExitStack() as stack:
            table = _RequestTable(raw_table, np.zeros(len(raw_table), bool), self._text_columns, log, Path())
            table.file_contents = file_contents
            table.exit_stack = stack
            yield table

    def _to_diagnostic(self, error: ErrorDetails) -> Diagnostic:
        """Reword pydantic's `error` about one record."""
        row, *keys = error["loc"]
        record = f"record {int(row) + 1}"
        if not keys:
            return Diagnostic(f"{record} is not an object with a key for each column", hint=_BODY_HINT)
        name = str(keys[0])
        if error["type"] != "missing":
            expected = self.field_specs[name].expected_description
            message = f'"{name}" in {record} must be {expected}, and is {error["input"]!r:.60}'
            return Diagnostic(message, hint="write null for a blank")
        unknown_keys = [key for key in error["input"] if key not in self.field_specs]
        hint = "every record needs each column that the model reads, or null"
        if closest := find_closest_name(name, unknown_keys[:MAX_SUGGESTION_KEYS]):
            hint = f'it has "{closest}"; {hint}'
        return Diagnostic(f'{record} has no "{name}"', hint=hint)


class _RequestTable(Table):
    """A table whose only media files are those in the request. No cell is ever treated as a path."""

    file_contents: Mapping[str, Sequence[bytes | None]]  # by column and row
    exit_stack: ExitStack  # deletes the temporary files

    @override
    def read_media_files(
        self, column: str, modality: MediaModality, directory: Path, span: Span | None
    ) -> list[MediaFile | None]:
        if column not in self.file_contents:
            raise make_error(f'"{column}" holds names of {modality} files, and a server opens no file by name')
        temporary_directory = Path(self.exit_stack.enter_context(TemporaryDirectory()))
        files: list[MediaFile | None] = []
        for row, content in enumerate(self.file_contents[column]):
            if content:
                path = temporary_directory / str(row)
                path.write_bytes(content)
                files.append(MediaFile(path, hashlib.sha256(content).digest()))
            else:
                files.append(None)
        return files


def _decode_base64(value: object, column: str, location: str) -> bytes | None:
    """Decode `value`, which may be wrapped in lines or in a data URL. Return None for a blank."""
    if value is None or value != value:
        return None
    text = str(value).partition(",")[2] if str(value).startswith("data:") else str(value)
    try:
        return base64.b64decode("".join(text.split()), validate=True) or None
    except binascii.Error, ValueError:
        hint = "send the file's contents in base64; a server opens no path or URL"
        raise make_error(f'"{column}" in {location} is not base64', hint=hint) from None
