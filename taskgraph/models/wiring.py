"""A set of nets that run together, and the layout of the matrix that holds what they read from other nets."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from taskgraph.features.preprocessor import Features
from taskgraph.graph.options.level_options import Level
from taskgraph.graph.plan import Feed
from taskgraph.models.layers import NARROW_INPUT_WIDTH, round_up_to_lanes
from taskgraph.models.net import Net, Nets
from taskgraph.models.weight_specs import InputWidths
from taskgraph.runtime.memmap import allocate_array

Signal = tuple[str, str]  # a net's name, and the kind of its output
_SIGNAL_KINDS = {"truth": "prediction", "oof": "detach"}  # what these feeds carry where they are not overridden


def get_feed_signal(feed: Feed) -> Signal:
    """Return the signal that `feed` carries where it is not overridden."""
    return feed.node, _SIGNAL_KINDS.get(feed.kind, feed.kind)


class Wiring:
    """The connections of `nets`. Wirings with equal `shape` can share a network, whatever the nets' names.

    A net's position is its index in `nets`. `is_overridden(name, feed)` says whether other values, such as labels, may
    replace a feed of the net `name`.

    The given matrix has a row for each row of the table. Its first column is zero. It also holds the signals of nets
    outside `nets` and, for each overridden feed, its values followed by a mask of the same width.
    """

    def __init__(self, nets: Nets, is_overridden: Callable[[str, Feed], bool] = lambda name, feed: False) -> None:
        self.nets = nets
        self.positions = {name: position for position, name in enumerate(nets)}
        # These three map to column offsets in the given matrix.
        self.external_signals: dict[Signal, int] = {}
        self.overrides: dict[Signal, int] = {}
        self.override_offsets: dict[tuple[str, Feed], int] = {}  # by the net that reads the feed
        self.given_width = 1
        for name, net in nets.items():
            for feed in net.feeds:
                if feed.node not in nets:
                    self._reserve_columns(self.external_signals, get_feed_signal(feed), feed.width)
                if is_overridden(name, feed):
                    offset = self._reserve_columns(self.overrides, (feed.node, feed.kind), 2 * feed.width)
                    self.override_offsets[name, feed] = offset

    def _reserve_columns(self, offsets: dict[Signal, int], signal: Signal, width: int) -> int:
        """Return the offset of `signal`, after adding `width` columns for it if `offsets` lacks it."""
        if signal not in offsets:
            offsets[signal] = self.given_width
            self.given_width += width
        return offsets[signal]

    def get_feeds_shape(self, name: str) -> Hashable:
        """Return a key for the sources of the feeds of the net `name`, which contains no names."""
        keys = []
        for feed in self.nets[name].feeds:
            source, kind = get_feed_signal(feed)
            offsets = self.external_signals.get((source, kind)), self.override_offsets.get((name, feed))
            keys.append((self.positions.get(source), kind, feed.width, *offsets))
        return tuple(keys)

    @cached_property
    def shape(self) -> Hashable:
        """A key for the nets and their connections, which contains no names."""
        return tuple(
            (net.learner, net.head, net.level, net.context_level, self.get_feeds_shape(name))
            for name, net in self.nets.items()
        )

    @cached_property
    def levels(self) -> list[Level]:
        """The levels above rows that any net uses."""
        return sorted({level for net in self.nets.values() for level in (net.level, net.context_level) if level})

    @cached_property
    def contexts(self) -> list[tuple[Level, Level]]:
        """The pairs of level and context level for which a net needs ordered sequences."""
        return sorted({(net.level, net.context_level) for net in self.nets.values() if net.learner.needs_sequences})

    @cached_property
    def joins_rows(self) -> bool:
        """Whether a batch needs whole units. If not, the nets train on their units' first rows, as on any rows."""
        nets = self.nets.values()
        return len({net.level for net in nets}) > 1 or any(net.context_level for net in nets)

    def build_given_matrix(
        self, row_count: int, signals: Mapping[Signal, np.ndarray], overrides: Mapping[Signal, np.ndarray]
    ) -> np.ndarray:
        """Lay out the external `signals` and the `overrides`, which are NaN on rows that keep their prediction."""
        dtype = np.result_type(np.float32, *signals.values(), *overrides.values())
        matrix = allocate_array((row_count, self.given_width), dtype)
        for signal, offset in self.external_signals.items():
            matrix[:, offset : offset + signals[signal].shape[1]] = signals[signal]
        for signal, offset in self.overrides.items():
            mask = ~np.isnan(overrides[signal])
            matrix[:, offset : offset + 2 * mask.shape[1]] = np.hstack([np.where(mask, overrides[signal], 0), mask])
        return matrix

    def get_feed_values(self, name: str, given: np.ndarray) -> np.ndarray:
        """Return from the matrix `given` the feeds of the net `name`, all external, with overrides applied."""
        parts = [given[:, :0]]
        for feed in self.nets[name].feeds:
            offset = self.external_signals[get_feed_signal(feed)]
            values = given[:, offset : offset + feed.width]
            if override_offset := self.override_offsets.get((name, feed)):
                override_values, mask = np.hsplit(given[:, override_offset : override_offset + 2 * feed.width], 2)
                values = np.where(mask, override_values, values)
            parts.append(values)
        return np.hstack(parts)

    def get_input_widths(self, features: Sequence[Features]) -> list[InputWidths]:
        """Return the input widths of each net, for one replica's `features` by position."""
        return [
            net.get_input_widths(net_features) for net, net_features in zip(self.nets.values(), features, strict=True)
        ]

    def get_size_classes(self, features: Sequence[Features]) -> Hashable:
        """Return a key for the widths of `features`. Replicas with equal keys can be padded to one width cheaply."""
        return tuple(map(get_size_class, self.nets.values(), self.get_input_widths(features), strict=True))

    def get_max_input_widths(self, features_by_replica: Sequence[Sequence[Features]]) -> list[InputWidths]:
        """Return the widths to which each net is padded in a pack of these replicas."""
        maxima = np.max([self.get_input_widths(features) for features in features_by_replica], 0).tolist()
        return [
            InputWidths(round_up_to_lanes(dense) if net.learner.paddable else dense, terms, feeds)
            for net, (dense, terms, feeds) in zip(self.nets.values(), maxima, strict=True)
        ]


def get_size_class(net: Net, input_widths: InputWidths) -> Hashable:
    """Return a key that is equal for `input_widths` that `net` can be padded between."""
    if not net.learner.paddable:
        return input_widths
    return _get_width_class(input_widths.dense), _get_width_class(input_widths.terms)


def _get_width_class(width: int) -> int:
    """Return 0 for no features, 1 up to `NARROW_INPUT_WIDTH`, and one more for each further factor of 4."""
    if not width:
        return 0
    return 1 + max(0, math.ceil(math.log(width / NARROW_INPUT_WIDTH, 4) - 1e-9))
