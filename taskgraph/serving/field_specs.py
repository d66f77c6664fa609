"""The fields of a request's records: their types, descriptions and examples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    WithJsonSchema,
)

from taskgraph.diagnostics import (
    format_list,
)
from taskgraph.escaping import escape_markdown
from taskgraph.features.blocks import BlockLayout
from taskgraph.graph.options.column_options import Combine, Copy, Extract, FillDown, Recode
from taskgraph.graph.plan import DerivedColumn
from taskgraph.inference.ensemble import Ensemble

MAX_LISTED_CATEGORIES = 30  # in the description of a field
_NUMBER_TYPE = float | Annotated[Literal[""], AfterValidator(lambda blank: None)] | None
_SCALAR_TYPE = StrictStr | StrictInt | StrictFloat | StrictBool | None
_JSON_TYPES = {"number": ["number"], "text": ["string"], "file": ["string"]}


@dataclass(frozen=True)
class FieldSpec:
    """The value that a record holds under one key. The kind `key` is the row's id."""

    kind: Literal["number", "category", "text", "file", "key"]
    description: str
    example: object = None
    required: bool = True

    @property
    def type(self) -> Any:
        """The pydantic type, with its JSON schema."""
        json_types = _JSON_TYPES.get(self.kind, ["string", "number", "boolean"])
        schema = WithJsonSchema({"type": [*json_types, "null"], "description": self.description})
        value_type = _NUMBER_TYPE if self.kind == "number" else _SCALAR_TYPE
        return Annotated[value_type, Field(union_mode="left_to_right"), schema]

    @property
    def expected_description(self) -> str:
        """The expected type, for an error message."""
        return {"number": "a number", "text": "text", "file": "a file in base64"}.get(self.kind, "text or a number")

    @property
    def is_derivable(self) -> bool:
        """Whether a `column` statement may compute this field from others."""
        return self.kind not in ("file", "key")


def build_field_specs(ensemble: Ensemble, given: Sequence[str]) -> dict[str, FieldSpec]:
    """Return a field for each column that `ensemble` reads, including the labels of the `given` tasks."""
    fields = {}
    if id_column := ensemble.plan.data.options.id:
        description = "Comes back as `id`. Without it, records count from 1."
        fields[id_column] = FieldSpec("key", description, "1", required=False)
    for name, is_key in ensemble.unit_columns.items():
        description = "Names a unit. Send all of a unit's rows in one request." if is_key else "Orders a unit's rows."
        fields[name] = FieldSpec("category", description, 1)
    if where := ensemble.row_filter:
        fields[where.column] = FieldSpec("category", "Decides whether the row counts toward its unit.", where.values[0])
    for task in given:
        description = "The true label, which is passed on in place of the prediction."
        fields |= dict.fromkeys(ensemble.architecture.outputs[task].columns, FieldSpec("category", description))
    layouts = [
        (f"{key}|{index}", layout) for key in ensemble.layouts for index, layout in enumerate(ensemble.layouts[key])
    ]
    # Numeric blocks come first, so that a column that is also read as text stays text.
    for state_key, layout in sorted(layouts, key=lambda item: not item[1].is_numeric):
        states = (member.features[state_key] for member in ensemble.members if state_key in member.features)
        fields |= _describe_block(layout, next(states, {}))
    return fields


def replace_derived_fields(
    fields: Mapping[str, FieldSpec], derived_columns: Sequence[DerivedColumn]
) -> dict[str, FieldSpec]:
    """Return `fields` with each of `derived_columns` replaced by its sources, as a row of the file would have them."""
    result = dict(fields)
    for derived in reversed(derived_columns):
        names = [name for name, field in result.items() if derived.can_produce(name) and field.is_derivable]
        if not names:
            continue
        replaced = [result.pop(name) for name in names]
        source_field = replaced[0]
        if not isinstance(derived.function, Copy | FillDown):
            description = escape_markdown(f"The column {derived.name} is made from it: {derived.function}.")
            source_field = FieldSpec("category", description, _make_source_example(derived, replaced[0]))
        for name in derived.function.sources:
            result.setdefault(name, source_field)
    return result


def _make_source_example(derived: DerivedColumn, field: FieldSpec) -> object:
    """Return a source value from which `derived` computes a non-blank `field`, since a unit's key may not be blank."""
    match derived.function:
        case Extract(pattern=pattern):
            prefix, capture, suffix = re.split("[{}]", pattern)
            is_match = field.example and fnmatchcase(str(field.example), capture.replace("[", "[[]"))
            prefix, capture, suffix = (re.sub(r"\?|\*+", "1", part) for part in (prefix, capture, suffix))
            return f"{prefix}{field.example if is_match else capture}{suffix}"
        case Recode(pairs=pairs):
            return next((pair[0] for pair in pairs if pair[-1]), "1")
        case Combine():
            return 1
    return None


def _describe_block(layout: BlockLayout, state: Mapping[str, np.ndarray]) -> dict[str, FieldSpec]:
    """Return a field for each column of `layout`. A number's example is its center in the fitted `state`."""
    if layout.is_numeric:
        centers = state.get("center", np.zeros(len(layout.columns)))
        return {
            name: FieldSpec("number", "A number.", float(f"{center:.4g}"))
            for name, center in zip(layout.columns, centers, strict=True)
        }
    if layout.source is None:
        fields = {}
        for name, categories in layout.categories.items():
            description = f"A category, such as {escape_markdown(format_list(categories, MAX_LISTED_CATEGORIES))}."
            fields[name] = FieldSpec("category", description, next(iter(categories), None))
        return fields
    modality = layout.settings.get("medium")
    if modality in ("image", "audio"):
        return dict.fromkeys(layout.columns, FieldSpec("file", f"The bytes of an {modality} file, in base64."))
    return dict.fromkeys(layout.columns, FieldSpec("text", "Text.", ""))
