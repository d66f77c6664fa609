"""A DAG of nets as one module, for any number of replicas. Training, prediction and export all run this."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from taskgraph.models.layers import NetInputs, SparseRows, TrainingStep
from taskgraph.models.learners.base_learner import LearnerOutputs
from taskgraph.models.learners.pointer import PointerLearner
from taskgraph.models.segments import UnitBatch, select_batch_rows
from taskgraph.models.stacked_nets import StackedNets
from taskgraph.models.weight_specs import Arrays, InputWidths
from taskgraph.models.wiring import Wiring, get_feed_signal, get_size_class

StackSignal = tuple[int, str]  # a stack's index, and the kind of its output
GIVEN_SIGNAL: StackSignal = -1, ""  # stands for `Batch.given`


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass. The dictionaries are by stack index."""

    dense: dict[int, Tensor]
    terms: dict[int, SparseRows]
    given: Tensor | None = None  # (replica, column, row), from the given matrix of `Wiring`
    overriding: bool = False  # whether the overrides in `given` replace their feeds
    items: dict[int, Any] = field(default_factory=dict)
    units: UnitBatch | None = None  # if None, each row stands for a unit of the nets' only level


class _SelectedRows(NamedTuple):
    """Has the interface of `SparseRows`, and keeps only `rows` of each result."""

    terms: SparseRows
    rows: Tensor

    def matmul(self, weight: Tensor) -> Tensor:
        return select_batch_rows(self.terms.matmul(weight), self.rows)

    def scatter_add(self, slots: Tensor, values: Tensor, width: int) -> Tensor:
        return select_batch_rows(self.terms.scatter_add(slots, values, width), self.rows)

    def to_dense(self, net_count: int) -> Tensor:
        return select_batch_rows(self.terms.to_dense(net_count), self.rows)


class _Route(NamedTuple):
    """How a stack's feeds are selected from the concatenated `signals` of earlier stacks."""

    signals: list[StackSignal]
    indices: Tensor | None  # None selects all, in order
    overrides: tuple[Tensor, ...]  # the indices of replaceable feeds, of their values and of their masks; or empty
    width: int  # of one net's feeds


class Network(nn.Module):
    """The nets of `wiring`, padded to `input_widths`. `template` gives the device and dtype.

    `weights` and the dropout `keys` are by replica and position. Only `trained_positions` leave evaluation mode.
    Siblings, which are nets of equal depth, shape and `stack_keys` entry, share one `StackedNets`.
    """

    def __init__(
        self,
        wiring: Wiring,
        input_widths: Sequence[InputWidths],
        weights: Sequence[Sequence[Arrays]],
        template: Tensor,
        trained_positions: Collection[int] = (),
        stack_keys: Sequence[Hashable] = (),
        keys: Tensor | None = None,
    ) -> None:
        super().__init__()
        names = list(wiring.nets)
        self.wiring = wiring
        self.replica_count = len(weights)
        self.trained_positions = trained_positions
        grouping_keys = [
            (position in trained_positions, stack_keys[position] if stack_keys else None)
            for position in range(len(names))
        ]
        self.siblings = _group_siblings(wiring, input_widths, grouping_keys)  # the positions in each stack
        self.net_locations = {
            position: (stack_index, sibling_index)
            for stack_index, positions in enumerate(self.siblings)
            for sibling_index, position in enumerate(positions)
        }
        if keys is None:
            keys = torch.arange(len(weights) * len(names)).view(len(weights), -1) << 40
        self.stacks: list[StackedNets] = []
        for positions in self.siblings:
            name = names[positions[0]]
            max_widths = InputWidths(*map(max, zip(*(input_widths[position] for position in positions), strict=True)))
            stack_weights = [replica_weights[position] for replica_weights in weights for position in positions]
            self.stacks.append(StackedNets(wiring.nets[name], max_widths, stack_weights, keys[:, positions], template))
            self.add_module(f"net_{name}", self.stacks[-1])  # a bare name could be that of a method, such as `train`
        self._routes = [
            self._build_route([names[position] for position in positions], template.device)
            for positions in self.siblings
        ]

    def run(self, batch: Batch, step: TrainingStep | None = None, stacks: Iterable[int] | None = None) -> Activations:
        """Run the `stacks` with these indices, or all, on `batch`. `step` is None outside training."""
        activations = Activations(self, batch)
        for index in range(len(self.stacks)) if stacks is None else stacks:
            feeds = _gather_feeds(self._routes[index], activations, batch.overriding)
            inputs = NetInputs(batch.dense.get(index), batch.terms.get(index), feeds, batch.items.get(index))
            stack_step = step if self.siblings[index][0] in self.trained_positions else None
            if batch.units:
                hidden, outputs = _run_on_units(self.stacks[index], inputs, stack_step, batch.units)
            else:
                hidden, outputs = self.stacks[index].forward(inputs, stack_step)
            if hidden is not None:
                activations.hidden[index] = hidden
            if outputs is not None:
                activations.outputs[index] = outputs
        return activations

    @property
    def replayable(self) -> bool:
        """Whether every pass launches the same kernels. A registered net or loss may not."""
        return not self.wiring.joins_rows and all(
            stack.learner.replayable and (not stack.head or stack.head.loss_function.is_replayable)
            for stack in self.stacks
        )

    def get_stack_indices(self, positions: Iterable[int]) -> list[int]:
        """Return the sorted indices of the stacks that hold the nets at `positions`."""
        return sorted({self.net_locations[position][0] for position in positions})

    def _build_route(self, names: list[str], device: torch.device) -> _Route:
        """Compute the indices that select the feeds of the sibling nets `names`."""
        wiring = self.wiring
        shares_feeds = len(set(map(wiring.get_feeds_shape, names))) == 1
        readers = names[:1] if shares_feeds else names
        feeds = [(name, feed, *get_feed_signal(feed)) for name in readers for feed in wiring.nets[name].feeds]
        offsets: dict[StackSignal, int] = {}
        total_width = 0
        for _, feed, source, kind in feeds:
            if source not in wiring.nets:
                continue
            stack_index, _ = self.net_locations[wiring.positions[source]]
            if (stack_index, kind) not in offsets:
                offsets[stack_index, kind] = total_width
                total_width += len(self.siblings[stack_index]) * feed.width

        indices: list[int] = []
        overrides: list[tuple[int, int, int]] = []
        for name, feed, source, kind in feeds:
            if source in wiring.nets:
                stack_index, sibling_index = self.net_locations[wiring.positions[source]]
                start = offsets[stack_index, kind] + sibling_index * feed.width
            else:  # the given matrix comes last
                start = offsets.setdefault(GIVEN_SIGNAL, total_width) + wiring.external_signals[source, kind]
            if value_offset := wiring.override_offsets.get((name, feed)):
                mask_offset = value_offset + feed.width
                overrides += [
                    (len(indices) + column, value_offset + column, mask_offset + column) for column in range(feed.width)
                ]
            indices += range(start, start + feed.width)
        is_identity = GIVEN_SIGNAL not in offsets and indices == list(range(total_width))
        return _Route(
            list(offsets),
            None if is_identity else torch.tensor(indices, device=device),
            tuple(torch.tensor(override_indices, device=device) for override_indices in zip(*overrides, strict=True)),
            sum(feed.width for feed in wiring.nets[names[0]].feeds),
        )


class Activations:
    """The hidden layers and raw outputs of one forward pass by stack index, and the signals derived from them."""

    def __init__(self, network: Network, batch: Batch) -> None:
        self.network = network
        self.hidden: dict[int, Tensor] = {}
        self.outputs: dict[int, Tensor] = {}
        self._units = batch.units
        self._signals = {} if batch.given is None else {GIVEN_SIGNAL: batch.given}

    def get_stack_signal(self, stack_index: int, kind: str) -> Tensor:
        """Return a stack's signal of the feed `kind`, as (replica, sibling x feature, row)."""
        if (stack_index, kind) not in self._signals:
            signal = self._compute_signal(stack_index, kind)
            self._signals[stack_index, kind] = signal.reshape(self.network.replica_count, -1, signal.shape[2])
        return self._signals[stack_index, kind]

    def get_net_signal(self, position: int, kind: str) -> Tensor:
        """Return the signal of the feed `kind` from the net at `position`, as (replica, feature, row)."""
        stack_index, sibling_index = self.network.net_locations[position]
        sibling_count = len(self.network.siblings[stack_index])
        return self.get_stack_signal(stack_index, kind).unflatten(1, (sibling_count, -1))[:, sibling_index]

    def _compute_signal(self, stack_index: int, kind: str) -> Tensor:
        stack = self.network.stacks[stack_index]
        if stack.head is None or kind == "hidden":
            return self.hidden[stack_index]
        outputs = self.outputs[stack_index]
        if kind == "scores":
            return outputs
        if kind == "pick":
            return self._select_pointer_classes(stack, outputs.detach())
        prediction = stack.head.predict(outputs)
        if kind == "hard":
            return stack.head.harden(prediction)
        return prediction.detach() if kind == "detach" else prediction

    def _select_pointer_classes(self, stack: StackedNets, outputs: Tensor) -> Tensor:
        """Return the class that the pointers of `stack` select from `outputs`, as (net, 1, row)."""
        units = self._units
        assert units
        pointer = cast(PointerLearner, stack.learner)
        segments = units.get_segments(stack.level, stack.context_level)
        if not stack.level:
            return pointer.select_class(outputs, segments)
        unit_outputs = select_batch_rows(outputs, units.unit_starts[stack.level])
        return select_batch_rows(pointer.select_class(unit_outputs, segments), units.codes[stack.level])


def _gather_feeds(route: _Route, activations: Activations, overriding: bool) -> Tensor | None:
    """Select a stack's feeds from `activations` by `route`, with the given overrides if `overriding`."""
    if not route.signals:
        return None
    parts = [activations.get_stack_signal(*signal) for signal in route.signals]
    feeds = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    if route.indices is not None:
        feeds = feeds.index_select(1, route.indices.to(feeds.device))
    if route.overrides and overriding:
        feed_indices, value_indices, mask_indices = route.overrides
        given = activations.get_stack_signal(*GIVEN_SIGNAL)
        values = given.index_select(1, value_indices)
        mask = given.index_select(1, mask_indices)
        feeds = feeds.index_copy(1, feed_indices, torch.lerp(feeds.index_select(1, feed_indices), values, mask))
    return feeds.reshape(-1, route.width, feeds.shape[2])


def _run_on_units(stack: StackedNets, inputs: NetInputs, step: TrainingStep | None, units: UnitBatch) -> LearnerOutputs:
    """Run `stack` on the first row of each unit of its level, and repeat the result on the unit's other rows."""
    if stack.context_level:
        inputs = inputs._replace(segments=units.get_segments(stack.level, stack.context_level))
    if not stack.level:
        hidden, outputs = stack.forward(inputs, step)
        return hidden, None if outputs is None else outputs.contiguous()
    first_rows = units.unit_starts[stack.level]
    dense, feeds = (None if x is None else select_batch_rows(x, first_rows) for x in (inputs.dense, inputs.feeds))
    terms = inputs.terms and cast(SparseRows, _SelectedRows(inputs.terms, first_rows))
    unit_results = stack.forward(inputs._replace(dense=dense, terms=terms, feeds=feeds), step)
    hidden, outputs = (
        None if result is None else select_batch_rows(result, units.codes[stack.level]).contiguous()
        for result in unit_results
    )
    return hidden, outputs


def _group_siblings(wiring: Wiring, input_widths: Sequence[InputWidths], keys: Sequence[Hashable]) -> list[list[int]]:
    """Return the positions in each stack, upstream first. Nets with different `keys` never share a stack."""
    depths: list[int] = []
    stacks: dict[Hashable, list[int]] = defaultdict(list)
    for position, (net, widths, key) in enumerate(zip(wiring.nets.values(), input_widths, keys, strict=True)):
        sources = (wiring.positions[feed.node] for feed in net.feeds if feed.node in wiring.nets)
        depth = max((depths[source] + 1 for source in sources), default=0)
        depths.append(depth)
        shape = net.learner, net.head, net.level, get_size_class(net, widths), widths.feeds
        unique_key = None if net.learner.stackable else position
        stacks[depth, shape, key, unique_key].append(position)
    return sorted(stacks.values(), key=lambda positions: depths[positions[0]])
