"""The names under which dataclasses and their fields are saved in a run directory.

A class declares them with `saved_as`, so that it can be renamed in Python without changing the format.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

Settings = dict[str, Any]  # JSON values that a source or an encoder chose in training, saved with the run


@dataclass(frozen=True)
class RecordSchema:
    """The saved `tag` of a dataclass, and the name of the field that each saved key holds."""

    tag: str
    field_names: Mapping[str, str]


SCHEMAS: dict[type, RecordSchema] = {}


def saved_as[T](tag: str, /, **field_names: str) -> Callable[[type[T]], type[T]]:
    """Return a decorator that declares a dataclass's saved `tag`, and a saved key for every field.

    Each keyword is a saved key, and its value is the name of the field. Tags and keys that a release has written
    must not change. A new field needs a default that keeps the behavior of older runs.
    """

    def register_schema(record_class: Any) -> Any:
        declared_names = sorted(field_names.values())
        actual_names = sorted(field.name for field in fields(record_class))
        if declared_names != actual_names:
            raise TypeError(f"saved_as({tag!r}) lists the fields {declared_names}, expected {actual_names}")
        SCHEMAS[record_class] = RecordSchema(tag, field_names)
        keys_by_field = {field_name: key for key, field_name in field_names.items()}
        record_class.__pydantic_config__ = {"alias_generator": keys_by_field.__getitem__}  # for TypeAdapter
        return record_class

    return register_schema


def get_saved_fields(record: object) -> dict[str, Any]:
    """Return the field values of `record` by saved key."""
    return {key: getattr(record, field_name) for key, field_name in SCHEMAS[type(record)].field_names.items()}


def to_saved_dict(record: object) -> dict[str, Any]:
    """Return the field values of `record` by saved key, with nested records converted too."""
    return _convert_records(get_saved_fields(record))


def _convert_records(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_records(item) for key, item in value.items()}
    return to_saved_dict(value) if is_dataclass(value) else value


def from_saved_fields[T](record_class: type[T], /, **values: Any) -> T:
    """Build a `record_class` from `values` by saved key. Raise `KeyError` for an unknown key."""
    field_names = SCHEMAS[record_class].field_names
    return record_class(**{field_names[key]: value for key, value in values.items()})
