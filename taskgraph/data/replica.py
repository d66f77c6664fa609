"""A replica: the training rows, validation rows and targets of one fold, seed and member."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from taskgraph.data.dataset import Dataset
from taskgraph.data.labels import Label
from taskgraph.data.randomness import create_rng
from taskgraph.data.stratification import stratified_group_split
from taskgraph.data.targets import Supervision, Targets, fit_targets
from taskgraph.data.validation_split import select_validation_rows
from taskgraph.diagnostics import make_error
from taskgraph.runtime.memmap import allocate_array, spill_array
from taskgraph.schema import saved_as
from taskgraph.tables.categories import count_distinct

INNER_FOLDS = 4  # folds of the training groups, for out-of-fold predictions
MAX_VALUE_LABELS = 8  # numeric labels that feature scaling may consult, which bounds its time
TOLERANCE = 1e-9  # for the rounding error of a fraction


@saved_as("ReplicaId", fold="fold", seed="seed", member="member")
@dataclass(frozen=True, order=True)
class ReplicaId:
    """The indices of a replica's fold, seed and ensemble member."""

    fold: int
    seed: int
    member: int


class Replica:
    """The data of one model. `train` and `validation` are disjoint row indices within the fold's training rows."""

    def __init__(self, dataset: Dataset, replica_id: ReplicaId) -> None:
        self.dataset = dataset
        self.id = replica_id
        self.fold = dataset.folds[replica_id.fold]
        self.seed_key: tuple[object, ...] = (replica_id.seed, self.fold.name, replica_id.member)
        self.train, self.validation = map(spill_array, self._split_training_rows())
        self._targets: dict[Supervision, Targets] = {}

    def get_targets(self, supervision: Supervision) -> Targets:
        """Return the targets for `supervision`, which hold only the labels of the training and validation rows."""
        if supervision not in self._targets:
            self._targets[supervision] = fit_targets(self._get_visible_values(supervision), supervision, self.train)
        return self._targets[supervision]

    @property
    def weighted_train(self) -> np.ndarray:
        """The rows of `train` whose weight is not 0. The others are only context for the rest of their unit."""
        weights = self.dataset.weights
        if weights is None or not weights[self.train].any():
            return self.train
        return self.train[weights[self.train] > 0]

    @cached_property
    def value_labels(self) -> np.ndarray:
        """The last numeric labels of the base and this variant, as (row, label), with NaN where they are hidden."""
        fractions: dict[Label, float] = {}
        for label, fraction in self.dataset.required_labels:
            if not label.classes:
                fractions[label] = min(fraction, fractions.get(label, 1))
        labels = list(fractions)[-MAX_VALUE_LABELS:]
        values = allocate_array((len(labels), len(self.dataset.groups)))
        for index, label in enumerate(labels):
            values[index] = np.where(self.get_labelled_mask(label, fractions[label]), label.values[:, 0], np.nan)
        return values.T

    @cached_property
    def inner_replicas(self) -> list[InnerReplica]:
        """Replicas that each leave out some of the training groups, to predict them out of fold."""
        groups = self.dataset.clusters[self.train]
        fold_count = min(INNER_FOLDS, count_distinct(groups))
        if fold_count < 2:
            span = self.dataset.options.get_span("group")
            raise make_error("`oof` needs at least two training groups", span, "use more groups")
        has_label = np.array([mask[self.train] for mask in self._get_required_masks()])
        strata = (has_label / has_label.sum(1, keepdims=True).clip(1)).max(0)  # identifies each row's scarcest label
        rng = create_rng(*self.seed_key, "inner")
        parts = stratified_group_split(groups, strata, np.full(fold_count, 1 / fold_count), rng)
        return [InnerReplica(self, index, parts == index) for index in range(fold_count)]

    def get_labelled_mask(self, label: Label, fraction: float) -> np.ndarray:
        """Return a mask of the rows whose `label` may be used if only `fraction` of the groups are labelled.

        All members have the same mask, or together they would see more.
        """
        if fraction == 1:
            return label.is_present
        sides = [self._apply_mix(self._get_unreserved_rows())]
        if len(self.fold.validation):
            sides.append(self.fold.validation)
        min_group_count = 2 // len(sides)  # one group to train on, and one to validate on
        labelled_groups = []
        for side in sides:
            groups = self._shuffle_groups(side[label.is_present[side]], "labelled")
            labelled_groups.append(groups[: max(min_group_count, math.ceil(fraction * len(groups) - TOLERANCE))])
        return label.is_present & np.isin(self.dataset.groups, np.concatenate(labelled_groups))

    def has_rows_on_both_sides(self, mask: np.ndarray) -> bool:
        """Return whether `mask` selects some training rows and some validation rows."""
        return bool(mask[self.train].any() and mask[self.validation].any())

    def _get_visible_values(self, supervision: Supervision) -> np.ndarray:
        """Return the values of the label of `supervision`, with NaN in every row that this replica may not use."""
        label = supervision.label
        fold_values = label.get_fold_values(self.fold.training, self.dataset.groups)
        is_labelled = self.get_labelled_mask(label, supervision.labelled)
        is_visible = np.zeros(len(fold_values), bool)
        for side, rows in ("training", self.train), ("validation", self.validation):
            if not is_labelled[rows].any():
                message = f'fold {self.fold.name} has no {side} rows with the label "{label.columns[0]}"'
                hint = "each label needs two groups or more outside the test rows: one to learn, one to validate"
                raise make_error(message, supervision.span, hint)
            is_visible[rows] = is_labelled[rows]
        values = allocate_array(fold_values.shape, fold_values.dtype)
        values.fill(np.nan)
        np.copyto(values, fold_values, where=is_visible[:, None])
        return values

    def _get_required_masks(self) -> list[np.ndarray]:
        return [self.get_labelled_mask(label, fraction) for label, fraction in self.dataset.required_labels]

    def _get_unreserved_rows(self) -> np.ndarray:
        """Return the fold's training rows without its predefined validation rows."""
        rows = self.fold.training
        return rows[~np.isin(rows, self.fold.validation)] if len(self.fold.validation) else rows

    def _split_training_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and the validation rows. Successive members validate on different groups."""
        dataset = self.dataset
        rows = self._apply_mix(self._get_unreserved_rows())
        if len(self.fold.validation):
            return rows, self.fold.validation
        fraction = dataset.options.validation
        cycle, rotation = divmod(self.id.member, int(1 / fraction + TOLERANCE))
        rng = create_rng(self.id.seed, self.fold.name, cycle, "validation")
        is_validation = select_validation_rows(
            rows, dataset.groups, fraction, rotation, dataset.stratification_labels, self._get_required_masks(), rng
        )
        return rows[~is_validation], rows[is_validation]

    def _shuffle_groups(self, rows: np.ndarray, purpose: str) -> np.ndarray:
        """Return the groups of `rows` in a random order for `purpose`, which all members of a seed and fold share."""
        all_groups = np.flatnonzero(np.bincount(self.dataset.groups[self.fold.training]))
        shuffled = create_rng(self.id.seed, self.fold.name, purpose).permutation(all_groups)
        return shuffled[np.isin(shuffled, self.dataset.groups[rows])]

    def _apply_mix(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` whose groups are sampled in the proportion that the `mix` option sets, if any."""
        mix = self.dataset.options.mix
        mix_mask = self.dataset.mix_mask
        if mix is None or mix_mask is None:
            return rows
        matching_groups = self._shuffle_groups(rows[mix_mask[rows]], "mix")
        other_groups = self._shuffle_groups(rows[~mix_mask[rows]], "mix")
        if np.isin(matching_groups, other_groups).any():
            hint = "`mix` takes whole groups: use a group's trait"
            raise make_error(f'"{mix.column}" varies within a group', mix.get_span(), hint)
        group_count = min(len(matching_groups), len(other_groups))  # the largest that allows every proportion
        if group_count < 2:
            message = f'too few training groups with or without "{mix.value}"'
            raise make_error(message, mix.get_span(), "`mix` needs both kinds")
        matching_count = round(mix.share * group_count)
        sampled_groups = np.concatenate(
            [matching_groups[:matching_count], other_groups[: group_count - matching_count]]
        )
        return rows[np.isin(self.dataset.groups[rows], sampled_groups)]


class CalibrationReplica(Replica):
    """Trains and validates within its parent's training rows, so that the parent's validation rows are new to it."""

    def __init__(self, parent: Replica, masks: Sequence[np.ndarray]) -> None:
        """Split the training rows of `parent` so that both sides get rows of each of `masks`, if there are enough."""
        self.dataset = dataset = parent.dataset
        self.id = parent.id
        self.fold = parent.fold
        self.seed_key = (*parent.seed_key, "calibration")
        self._targets = {}
        rng = create_rng(*self.seed_key)
        is_validation = select_validation_rows(
            parent.train, dataset.groups, dataset.options.validation, 0, dataset.stratification_labels, masks, rng
        )
        self.train = parent.train[~is_validation]
        self.validation = parent.train[is_validation]


class InnerReplica(Replica):
    """Fits its own features and weights, but keeps its parent's targets, so that predictions share a scale."""

    def __init__(self, parent: Replica, fold_index: int, is_held_out: np.ndarray) -> None:
        """Train on the training rows of `parent` but those that the mask `is_held_out` selects."""
        self.dataset = parent.dataset
        self.id = parent.id
        self.fold = parent.fold
        self.seed_key = (*parent.seed_key, fold_index)
        self.train = spill_array(parent.train[~is_held_out])
        self.held_out = spill_array(parent.train[is_held_out])
        self.validation = parent.validation
        self._parent = parent

    @override
    def get_targets(self, supervision: Supervision) -> Targets:
        return self._parent.get_targets(supervision)
