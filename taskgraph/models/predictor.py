"""The predictions of trained members, in the labels' units."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from taskgraph.data.units import Units
from taskgraph.features.preprocessor import Features, FeatureSet, Preprocessor
from taskgraph.graph.plan import Feed
from taskgraph.models.batches import pad_row_lists
from taskgraph.models.net import Net
from taskgraph.models.network import Network
from taskgraph.models.packing import evaluate_signals
from taskgraph.models.trained_model import Architecture, Member, get_task_name
from taskgraph.models.wiring import Signal, Wiring
from taskgraph.runtime.memmap import spill_array

Predictions = dict[str, np.ndarray]  # by task: (row, label column, class), with one "class" for a value


@dataclass(frozen=True)
class Scenario:
    """A change to what tasks pass downstream: the true label if `known`, or the predicted class if `hard`."""

    known: Collection[str] = ()
    hard: Collection[str] = ()

    def affects(self, feed: Feed) -> bool:
        """Return whether `feed` carries the prediction of a task that this scenario changes."""
        return feed.kind not in ("hidden", "scores") and get_task_name(feed.node) in (*self.known, *self.hard)


class Predictor:
    """Predicts `rows` for each of `members`. A scenario runs again only the nets that it changes.

    `preprocessors` and `rows` have an entry for each member. `template` gives the device and dtype.
    """

    def __init__(
        self,
        architecture: Architecture,
        members: Sequence[Member],
        preprocessors: Sequence[Preprocessor],
        rows: Sequence[np.ndarray],
        template: Tensor,
        build_network: Callable[..., Network] = Network,
    ) -> None:
        self.architecture = architecture
        self.members = members
        self.preprocessors = preprocessors
        self.rows = rows
        self.template = template
        self.build_network = build_network
        self._padded_rows = pad_row_lists(rows)[0]
        self._features: dict[tuple[int, FeatureSet], Features] = {}
        self._base_signals: list[dict[Signal, np.ndarray]] = [{} for _ in members]  # with no scenario

    def predict(
        self, tasks: Collection[str], scenarios: Sequence[Scenario], labels: Sequence[Mapping[str, np.ndarray]] = ()
    ) -> list[list[Predictions]]:
        """Return the predictions of `tasks`, by scenario and member.

        `labels` has, for each member and known task, the label values of the whole table.
        """
        output_nets = {task: self.architecture.outputs[task].net for task in tasks}
        primary_nets = {task: self.architecture.get_primary_net(task) for task in tasks}
        wirings = [self._build_scenario_wiring(scenario) for scenario in scenarios]
        changed_tasks = [[task for task in output_nets if primary_nets[task] in wiring.nets] for wiring in wirings]

        required_signals = {(net, "prediction") for net in output_nets.values()}
        for wiring, scenario_tasks in zip(wirings, changed_tasks, strict=True):
            required_signals.update(wiring.external_signals)
            for task in scenario_tasks:
                required_signals |= {(primary_nets[task], "scores"), (output_nets[task], "scores")}
        self._compute_base_signals(required_signals)
        base_predictions = [
            {task: self._to_label_space(task, signals[net, "prediction"], index) for task, net in output_nets.items()}
            for index, signals in enumerate(self._base_signals)
        ]

        results = []
        for wiring, scenario_tasks in zip(wirings, changed_tasks, strict=True):
            if not scenario_tasks:
                results.append(base_predictions)
                continue
            changes = self._predict_scenario(wiring, scenario_tasks, labels)
            results.append([base | changed for base, changed in zip(base_predictions, changes, strict=True)])
        return results

    def _compute_base_signals(self, signals: set[Signal]) -> None:
        """Add those of `signals` that are missing to `_base_signals`."""
        if missing_signals := signals - self._base_signals[0].keys():
            results = self._evaluate(Wiring(self.architecture.nets), missing_signals, [{}] * len(self.members))
            for cached_signals, new_signals in zip(self._base_signals, results, strict=True):
                cached_signals.update(new_signals)

    def _build_scenario_wiring(self, scenario: Scenario) -> Wiring:
        """Return the wiring of the nets whose results `scenario` changes, apart from blends."""

        def harden(feed: Feed) -> Feed:
            is_hard = get_task_name(feed.node) in scenario.hard and scenario.affects(feed) and feed.kind != "pick"
            return replace(feed, kind="hard") if is_hard else feed

        nets: dict[str, Net] = {}
        for name, net in self.architecture.nets.items():
            if any(scenario.affects(feed) or (feed.node in nets and feed.kind != "scores") for feed in net.feeds):
                nets[name] = replace(net, feeds=tuple(map(harden, net.feeds)))
        return Wiring(nets, lambda name, feed: get_task_name(feed.node) in scenario.known and scenario.affects(feed))

    def _predict_scenario(
        self, wiring: Wiring, tasks: Sequence[str], labels: Sequence[Mapping[str, np.ndarray]]
    ) -> list[Predictions]:
        """Return each member's predictions of `tasks`, whose primary nets are in the scenario's `wiring`."""
        overrides = [
            {signal: self._encode_labels(signal, labels[index], index) for signal in wiring.overrides}
            for index in range(len(self.members))
        ]
        score_signals = {task: (self.architecture.get_primary_net(task), "scores") for task in tasks}
        return [
            {task: self._predict_from_scores(task, signals[signal], index) for task, signal in score_signals.items()}
            for index, signals in enumerate(self._evaluate(wiring, score_signals.values(), overrides))
        ]

    def _predict_from_scores(self, task: str, scores: np.ndarray, member_index: int) -> np.ndarray:
        """Return the prediction of `task` from the changed `scores` of its primary net.

        A blend moves by that change times its total weight, and not only the primary net's weight, since a true label
        is new information to the blend's other models too.
        """
        output_net = self.architecture.outputs[task].net
        primary_net = self.architecture.get_primary_net(task)
        head = self.architecture.nets[output_net].head
        assert head
        if output_net != primary_net:
            base_signals = self._base_signals[member_index]
            total_weight = self.members[member_index].weights[output_net]["shares"].sum()
            scores = base_signals[output_net, "scores"] + (scores - base_signals[primary_net, "scores"]) * total_weight
        prediction = head.predict(torch.from_numpy(scores.T[None]).contiguous())[0].T.numpy()
        return self._to_label_space(task, prediction, member_index)

    def _evaluate(
        self, wiring: Wiring, signals: Iterable[Signal], overrides: Sequence[Mapping[Signal, np.ndarray]]
    ) -> list[dict[Signal, np.ndarray]]:
        """Return each member's `signals` on its padded rows, with its `overrides`."""
        nets = wiring.nets.values()
        weights = [[member.weights[name] for name in wiring.nets] for member in self.members]
        if len(self.members) == 1 and wiring.given_width == 1:  # nothing to stack, so the rows need no copy
            features = [[self.preprocessors[0].transform(net.inputs) for net in nets]]
            given = None
            rows = list(self._padded_rows)
        else:
            row_count = self._padded_rows.shape[1]
            features = [[self._get_features(index, net.inputs) for net in nets] for index in range(len(self.members))]
            given = [
                wiring.build_given_matrix(
                    row_count, {signal: base_signals[signal] for signal in wiring.external_signals}, member_overrides
                )
                for base_signals, member_overrides in zip(self._base_signals, overrides, strict=True)
            ]
            rows = [np.arange(row_count)] * len(self.members)
        return evaluate_signals(wiring, weights, features, given, rows, signals, self.template, self.build_network)

    def _get_features(self, member_index: int, inputs: FeatureSet) -> Features:
        """Return a member's features of `inputs` on its padded rows."""
        key = member_index, inputs
        if key not in self._features:
            features = self.preprocessors[member_index].transform(inputs)
            self._features[key] = features.take(self._padded_rows[member_index], self._units[member_index])
        return self._features[key]

    @cached_property
    def _units(self) -> list[Units | None]:
        return [
            preprocessor.units and preprocessor.units.take(rows)
            for preprocessor, rows in zip(self.preprocessors, self._padded_rows, strict=True)
        ]

    def _encode_labels(self, signal: Signal, labels: Mapping[str, np.ndarray], member_index: int) -> np.ndarray:
        """Return the values that override `signal` on a member's padded rows, from the table's `labels`."""
        net_name, kind = signal
        task = get_task_name(net_name)
        net = self.architecture.nets[task]
        assert net.head
        rows = self._padded_rows[member_index]
        if units := self.preprocessors[member_index].units:
            rows = units.get_first_rows(net.level)[rows]
        values = labels[task][rows]
        if kind != "pick":
            center, scale = self.members[member_index].labels[task]["scales"]
            values = net.head.encode_as_feed((values - center) / scale)
        return values if self.template.dtype == torch.float64 else values.astype(np.float32)

    def _to_label_space(self, task: str, prediction: np.ndarray, member_index: int) -> np.ndarray:
        """Drop the padding from a member's `prediction`, (row, output), and convert it to the label's units."""
        head = self.architecture.nets[self.architecture.outputs[task].net].head
        assert head
        arrays = self.members[member_index].labels[task]
        label_state = {name: torch.tensor(array[None]) for name, array in arrays.items()}
        unpadded = prediction[: len(self.rows[member_index])]
        return spill_array(head.to_label_space(torch.from_numpy(unpadded.T[None]), label_state)[0].numpy())
