"""Load the saved models of a variant, and average their predictions."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from taskgraph.data.replica import ReplicaId
from taskgraph.data.unit_reader import UnitReader, collect_level_spans
from taskgraph.data.units import Units
from taskgraph.diagnostics import Diagnostic, make_error, suggest_name
from taskgraph.encoders.encoder_runner import clear_item_caches
from taskgraph.features.blocks import Block, BlockLayouts
from taskgraph.features.preprocessor import Preprocessor
from taskgraph.features.profiles import Profiles
from taskgraph.features.replay import list_required_columns, replay_blocks
from taskgraph.features.sources.source_registry import get_file_option
from taskgraph.graph import registry
from taskgraph.graph.options.data_options import Equals
from taskgraph.graph.options.source_options import InputSource
from taskgraph.graph.plan import Plan, list_registered_names, list_unit_columns
from taskgraph.inference.given_labels import read_given_labels
from taskgraph.inference.network_cache import NetworkCache
from taskgraph.inference.row_filter import find_excluded_rows
from taskgraph.metrics.decisions import DecisionRule
from taskgraph.models.encoder_nets import find_tuned_nets
from taskgraph.models.predictor import Predictions, Predictor, Scenario
from taskgraph.models.trained_model import Architecture, Member
from taskgraph.runtime.cpu import configure_cpu, disable_malloc_trim, get_default_core_count
from taskgraph.storage.architecture_file import load_architecture
from taskgraph.storage.fingerprint import compute_fingerprint, find_comparison_obstacle
from taskgraph.storage.model_files import (
    ARCHITECTURE_FILE,
    FEATURES_FILE,
    get_candidate_directory,
    read_conventions,
    read_layouts,
    read_member,
    read_profiles,
)
from taskgraph.storage.run_record import RECORD_FILE, RegisteredCode, RunRecord, make_corruption_error, verify_file
from taskgraph.tables.conventions import ReadConventions
from taskgraph.tables.table import Table

MAX_WORKING_VALUES = 1 << 22  # features and weights that are in memory at once
MIN_CHUNK_ROWS = 256  # rows that are predicted at once, however wide they are
MIN_THREADED_ROWS = 4096  # with fewer rows, synchronizing threads costs more than it saves


class SelectedCandidate(NamedTuple):
    """A `choose` candidate, with the models of the seeds and folds that selected it."""

    architecture: Architecture
    inputs: tuple[str, ...]
    members: list[Member]


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The models of one variant, with everything that is needed to turn a new table into their inputs."""

    plan: Plan
    architecture: Architecture
    layouts: BlockLayouts
    members: list[Member]
    joins: list[str]  # the paths of the joined files in training, relative to the table
    directory: Path  # the base of the paths of sources' files
    precision: str = "float32"
    copied_files: Mapping[str, str] = field(default_factory=dict)  # those paths, by the name in the spec
    registered: Sequence[RegisteredCode] = ()  # the user's code that predictions depend on, as it was in training
    # Set if folds selected different candidates. `architecture` is then the first's, and only its outputs apply to all.
    selected_candidates: Sequence[SelectedCandidate] = ()
    profiles: Profiles = field(default_factory=dict, repr=False)
    conventions: ReadConventions | None = None  # of the training table; formats 1 to 4 have none
    networks: NetworkCache = field(default_factory=NetworkCache, repr=False)

    @classmethod
    def load(cls, directory: Path, record: RunRecord, plan: Plan, fold: str | None, seed: int | None) -> Ensemble:
        """Load the models of `plan` from the run `directory`: all of them, or those of one `fold` or `seed`."""
        variant = record.variants[plan.name]
        if variant.failure:
            raise make_error(f"`{plan.name}` has no models: {variant.failure}", hint="choose another with --variant")
        paths = {index: get_candidate_directory(variant.models, index) for index in set(chain(*variant.chosen))}
        paths = paths or {0: variant.models}
        descriptions = {
            candidate: json.loads(verify_file(directory, f"{path}/{FEATURES_FILE}", record).read_bytes())
            for candidate, path in paths.items()
        }
        first_description = next(iter(descriptions.values()))
        fold_names = first_description["folds"]
        if variant.chosen and list(map(len, variant.chosen)) != [plan.train.seeds] * len(fold_names):
            raise make_corruption_error(directory / RECORD_FILE)
        ids_by_candidate = _select_replicas(plan, variant.chosen, first_description, fold, seed)

        inputs: dict[str, Any] = {}
        copied_files: dict[str, str] = {}
        for candidate in ids_by_candidate:
            inputs |= descriptions[candidate]["inputs"]
            copied_files |= descriptions[candidate]["files"]
        for name in record.checksums:
            if any(Path(name).is_relative_to(path) for path in copied_files.values()):
                verify_file(directory, name, record)

        candidates = []
        for candidate, replica_ids in ids_by_candidate.items():
            path = verify_file(directory, f"{paths[candidate]}/{ARCHITECTURE_FILE}", record)
            architecture = load_architecture(path.read_bytes())
            members = [read_member(directory, record, plan.name, replica, architecture) for replica in replica_ids]
            input_keys = tuple(descriptions[candidate]["inputs"])
            candidates.append(SelectedCandidate(architecture.with_task_best_nets(members), input_keys, members))
        used_names = list_registered_names([plan])
        return cls(
            plan=plan,
            architecture=candidates[0].architecture,
            layouts=read_layouts(inputs),
            members=[member for selected in candidates for member in selected.members],
            joins=first_description["joins"],
            directory=directory,
            precision=record.precision,
            copied_files=copied_files,
            registered=[
                code for code in record.registered if code.kind != "loss" and (code.kind, code.name) in used_names
            ],
            selected_candidates=candidates if len(candidates) > 1 else (),
            profiles=read_profiles(descriptions[candidate] for candidate in ids_by_candidate),
            conventions=read_conventions(first_description),
        )

    @property
    def homogeneous_ensembles(self) -> list[Ensemble]:
        """This ensemble, split so that the members of each part have one architecture."""
        return [
            replace(
                self,
                architecture=architecture,
                layouts={key: self.layouts[key] for key in input_keys},
                members=members,
                selected_candidates=(),
            )
            for architecture, input_keys, members in self.selected_candidates
        ] or [self]

    @cached_property
    def _member_groups(self) -> list[Ensemble]:
        """The homogeneous ensembles, split by whether a member has separate best weights for some tasks.

        Most members keep one epoch for all their tasks, and need not compute a copy of the nets for each.
        """
        groups = []
        for ensemble in self.homogeneous_ensembles:
            architectures = {True: ensemble.architecture, False: ensemble.architecture.without_task_best_nets()}
            for has_copies, architecture in architectures.items():
                members = [member for member in ensemble.members if member.has_task_best_weights == has_copies]
                if members:
                    groups.append(replace(ensemble, architecture=architecture, members=members))
        return groups

    def check_code(self) -> list[Diagnostic]:
        """Raise if a registered net or source has changed, and return a warning for each that cannot be compared."""
        warnings = []
        for code in self.registered:
            if not code.fingerprint:  # format 1
                continue
            subject = f"the {code.kind} `{code.name}`"
            fingerprint = compute_fingerprint(registry.require_registered(code.kind, code.name))
            if obstacle := find_comparison_obstacle(code.fingerprint, fingerprint):
                message = f"{subject} cannot be checked for changes, since {obstacle}"
                warnings.append(Diagnostic(message, None, "register the same code as in training", "warning"))
            elif fingerprint != code.fingerprint:
                override = "add --accept-code (in Python, run.model(accept_code=True))"
                hint = f"register it as it was, or train again; if it computes the same, {override}"
                raise make_error(f"{subject}, or something that it uses, has changed since training", hint=hint)
        return warnings

    def get_decision_rule(self, task: str) -> DecisionRule:
        """Return the rule that turns the averaged predictions of `task` into decisions."""
        return DecisionRule.from_members([member.labels[task] for member in self.members])

    def read_blocks(self, table: Table) -> dict[str, list[Block]]:
        """Return the feature blocks of `table` by input key, laid out as in training."""
        return {
            key: replay_blocks(table, layouts, self.directory, self._relocate_source)
            for key, layouts in self.layouts.items()
        }

    def _relocate_source(self, source: InputSource) -> InputSource:
        """Point `source` to the run directory's copy of its file, if there is one."""
        option = get_file_option(source)
        path = option and self.copied_files.get(getattr(source, option))
        return source.model_copy(update={option: path}) if path else source

    @cached_property
    def unit_columns(self) -> dict[str, bool]:
        """The columns that identify units or order their rows, and whether each must be read as text."""
        order = self.plan.data.options.order
        return {name: name not in order for plan in self.plan.alternatives for name in list_unit_columns(plan)}

    @property
    def row_filter(self) -> Equals | None:
        """The spec's `where`, if it decides which rows a unit has. Otherwise it has no effect on predictions."""
        return self.plan.data.options.where if self.unit_columns else None

    @property
    def required_columns(self) -> dict[str, bool]:
        """The columns that are read, and whether each must be read as text."""
        columns = list_required_columns(self.layouts)
        return columns | {name: is_text or columns.get(name, False) for name, is_text in self.unit_columns.items()}

    def read_units(self, table: Table) -> UnitReader | None:
        """Read the units of `table` and check them as in training, or return None if the models use no units.

        An entirely blank row belongs to no unit.
        """
        if not self.unit_columns:
            return None
        rows = np.flatnonzero(np.any([table.read_keys(name) != "" for name in self.unit_columns], 0))
        if len(rows) < len(table):
            rows = np.flatnonzero(np.any([table.read_keys(name) != "" for name in self.required_columns], 0))
        is_excluded = None
        if self.row_filter:
            is_excluded = find_excluded_rows(table, self.row_filter, self.conventions)
            is_complete = np.all([table.read_keys(name) != "" for name in self.unit_columns], 0)
            rows = rows[(is_complete | ~is_excluded)[rows]]  # training required no key or order in excluded rows
        level_spans = collect_level_spans(self.plan.alternatives)
        reader = UnitReader(table, self.plan.data.options, rows, level_spans, is_excluded)
        for ensemble in self.homogeneous_ensembles:
            for net in ensemble.architecture.nets.values():
                if net.context_level:
                    reader.require_nesting(net.level, net.context_level, None)
        for plan in self.plan.alternatives:
            reader.check(plan, training=False)
        return reader

    def predict(
        self,
        table: Table,
        blocks: Mapping[str, Sequence[Block]],
        given: Collection[str],
        reader: UnitReader | None = None,
    ) -> Predictions:
        """Return the mean prediction of the members for every task, with shape (row, label column, class).

        `blocks` are those of `table`, from which the `given` tasks pass on their true labels. Pass `reader` to avoid
        reading the table's units again.
        """
        disable_malloc_trim()
        reader = reader or self.read_units(table)
        group_sums = [
            group._sum_predictions(table, {key: blocks[key] for key in group.layouts}, given, reader)
            for group in self._member_groups
        ]
        return {task: np.sum([sums[task] for sums in group_sums], 0) / len(self.members) for task in group_sums[0]}

    def _sum_predictions(
        self, table: Table, blocks: Mapping[str, Sequence[Block]], given: Collection[str], reader: UnitReader | None
    ) -> Predictions:
        """Return the sum of the members' predictions. They must all have one architecture."""
        outputs = self.architecture.outputs
        row_count = len(table)
        label_getters = {task: read_given_labels(table, self.plan.tasks[task], outputs[task], reader) for task in given}
        sums = {
            task: np.zeros((row_count, len(output.columns), len(output.classes) or 1))
            for task, output in outputs.items()
        }
        prototype = torch.zeros((), dtype=getattr(torch, self.precision))
        is_threaded = row_count >= MIN_THREADED_ROWS or bool(find_tuned_nets(self.architecture.nets))
        for rows, members in self._iter_chunks(blocks, row_count, reader.units if reader else None):
            chunk_blocks = {key: [replace(block, values=block.values[rows]) for block in blocks[key]] for key in blocks}
            indices = np.arange(len(range(row_count)[rows] if isinstance(rows, slice) else rows))
            units = reader.units.take(rows) if reader and not isinstance(rows, slice) else None
            labels = [
                {task: getter(rows, member.labels[task].get("medians")) for task, getter in label_getters.items()}
                for member in members
            ]
            preprocessors = [
                Preprocessor(chunk_blocks, len(indices), member.features, units=units) for member in members
            ]
            with configure_cpu(get_default_core_count() if is_threaded else 1):
                member_rows = [indices] * len(members)
                predictor = Predictor(self.architecture, members, preprocessors, member_rows, prototype, self.networks)
                (member_predictions,) = predictor.predict(outputs, [Scenario(known=given)], labels)
            for predictions in member_predictions:
                for task, values in predictions.items():
                    sums[task][rows] += values
        clear_item_caches()
        return sums

    def _iter_chunks(
        self, blocks: Mapping[str, Sequence[Block]], row_count: int, units: Units | None
    ) -> Iterator[tuple[slice | np.ndarray, list[Member]]]:
        """Yield the rows and the members to predict at once, within `MAX_WORKING_VALUES`.

        The grouping of the members does not depend on the table, so that their networks are built only once.
        """
        all_blocks = list(chain.from_iterable(blocks.values()))
        output_width = sum(net.head.width for net in self.architecture.nets.values() if net.head)
        dense_width = output_width + sum(block.width for block in all_blocks if not sparse.issparse(block.values))
        weight_count = sum(array.size for weights in self.members[0].weights.values() for array in weights.values())
        values_per_member = MIN_CHUNK_ROWS * dense_width + weight_count
        member_count = min(len(self.members), max(1, MAX_WORKING_VALUES // values_per_member))
        values_per_row = output_width + sum(block.element_count for block in all_blocks) // row_count
        chunk_size = max(MIN_CHUNK_ROWS, MAX_WORKING_VALUES // (member_count * values_per_row))
        slices = (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))
        for rows in units.split_rows(chunk_size) if units else slices:
            for start in range(0, len(self.members), member_count):
                yield rows, self.members[start : start + member_count]


def _select_replicas(
    plan: Plan, chosen: Sequence[Sequence[int]], description: Mapping[str, Any], fold: str | None, seed: int | None
) -> dict[int, list[ReplicaId]]:
    """Return the ids of the replicas of `fold` and `seed`, by the candidate that they belong to. None selects all.

    `chosen` has the candidates by fold and seed, or is empty. `description` is a parsed features.json.
    """
    fold_names = description["folds"]
    seed_count = plan.train.seeds
    if fold is not None and fold not in fold_names:
        raise make_error(f"`{plan.name}` has no fold `{fold}`", hint=suggest_name(fold, fold_names))
    if seed is not None and not 0 <= seed < seed_count:
        raise make_error(f"`{plan.name}` has no seed {seed}", hint=f"its seeds count from 0 to {seed_count - 1}")
    ids_by_candidate = defaultdict(list)
    for index in np.ndindex(len(fold_names), seed_count, plan.train.members or description["members"]):
        replica_id = ReplicaId(*index)
        if fold in (None, fold_names[replica_id.fold]) and seed in (None, replica_id.seed):
            ids_by_candidate[chosen[replica_id.fold][replica_id.seed] if chosen else 0].append(replica_id)
    return ids_by_candidate
