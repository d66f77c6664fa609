"""Migrate an older run directory to the current format, in memory. Its predictions do not change."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from taskgraph.features.scaling import CLIP
from taskgraph.schema import from_saved_fields, get_saved_fields
from taskgraph.storage.results import ModelRecord, PhaseRecord

if TYPE_CHECKING:  # it imports torch, which reading results does not need
    from taskgraph.models.trained_model import Architecture, Member


def migrate_member(saved: Any, architecture: Architecture, version: int) -> Member:
    """Return the `Member` for the deserialized model file `saved`, which is in format `version`."""
    if version >= 2:
        return saved
    from taskgraph.models.trained_model import Member

    member = Member({}, {}, {})
    for path, array in saved.items():  # format 1 stored flat arrays named section|owner|name
        section, _, rest = path.partition("|")
        owner, _, name = rest.rpartition("|")
        get_saved_fields(member)[section].setdefault(owner, {})[name] = array
    _add_default_scaling(member)
    _expand_ordinal_weights(member, architecture)
    return member


def get_legacy_constructors(version: int) -> dict[str, Callable[..., Any]]:
    """Return constructors, by saved tag, for the records whose tag or keys were different in format `version`."""
    if version >= 2:
        return {}
    return {
        "LessonRecord": partial(from_saved_fields, PhaseRecord),
        "ModelRecord": lambda lessons, **rest: from_saved_fields(ModelRecord, phases=lessons, **rest),
    }


def migrate_results(content: tuple[Any, ...], version: int) -> tuple[Any, ...]:
    """Return the variants' results, the warnings and the failed variants from `content` in format `version`."""
    if version >= 2:
        return content
    for variant in content[0].values():  # format 1 saved only the test rows, so estimate the training rows from them
        rows = variant["rows"]
        fold_count = len(set(variant["folds"]))
        if fold_count > 1:
            variant["training_rows"] = len(rows) * (fold_count - 1) / fold_count
        else:
            variant["training_rows"] = max(rows.max(initial=0) + 1 - len(rows), len(rows))
    return *content, {}


def _add_default_scaling(member: Member) -> None:
    """Add the scaling state that format 1 lacks: it clipped every numeric column at `CLIP`, and had no flags."""
    defaults = {"low": -np.inf, "high": np.inf, "limit": CLIP, "lowest": np.inf, "highest": -np.inf}
    for state in member.features.values():
        if "center" in state:
            for name, value in defaults.items():
                state[name] = np.full_like(state["center"], value)
            state |= dict.fromkeys(("flag_column", "flag_kind"), np.empty(0, np.int32))
            state |= dict.fromkeys(("flag_center", "flag_scale"), np.empty(0, np.float32))


def _expand_ordinal_weights(member: Member, architecture: Architecture) -> None:
    """Give each ordinal class its own logit. Format 1 had one score, times a slope linear in the class index."""
    for name, net in architecture.nets.items():
        if not net.head or net.head.loss != "ordinal" or net.head.class_count <= 2:
            continue
        slopes = np.linspace(-1, 1, net.head.class_count) * net.head.class_count**0.5
        weights = member.weights[name]
        for key, array in weights.items():
            if key.startswith("out_"):
                factors = slopes[None] if key == "out_terms" else slopes[:, None]
                weights[key] = np.kron(array, factors).astype(array.dtype)
