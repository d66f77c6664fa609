"""Group replicas into packs, each of which one network computes at once."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from taskgraph.features.preprocessor import Features
from taskgraph.models.batches import BatchLoader
from taskgraph.models.network import Network
from taskgraph.models.unit_loader import UnitLoader
from taskgraph.models.weight_specs import Arrays
from taskgraph.models.wiring import Signal, Wiring
from taskgraph.runtime.memmap import allocate_array
from taskgraph.runtime.threads import adapt_threads

# A pack grows until a step touches this many floats: on a CPU, about what its cache holds.
PACK_FLOATS = {"cpu": 1 << 22, "cuda": 1 << 28}
FLOATS_PER_WEIGHT = 4  # the weight, its gradient and two moments
EVALUATION_STEP_ROWS = 32  # the nominal batch size by which packs are sized outside training


def estimate_step_floats(
    wiring: Wiring, weights: Sequence[Arrays], features: Sequence[Features], row_count: int, sparse_steps: bool = False
) -> float:
    """Estimate how many floats one replica's step on `row_count` rows touches, or infinity if it cannot share a pack.

    With `sparse_steps`, the weights of terms have no moments and no dense gradient.
    """
    nets = wiring.nets.values()
    if wiring.joins_rows or not all(net.learner.stackable for net in nets):
        return math.inf
    floats_per_row = sum(
        widths.dense + widths.feeds + 4 * net.learner.hidden
        for net, widths in zip(nets, wiring.get_input_widths(features), strict=True)
    )
    weight_floats = sum(
        array.size * (1 if sparse_steps and name.endswith("_terms") else FLOATS_PER_WEIGHT)
        for net_weights in weights
        for name, array in net_weights.items()
    )
    return weight_floats + row_count * floats_per_row


def split_into_packs[T](
    items: Iterable[T], get_shape: Callable[[T], Hashable], count_floats: Callable[[T], float], template: Tensor
) -> Iterator[list[T]]:
    """Yield even packs of `items` of equal shape, within the `PACK_FLOATS` of the device of `template`."""
    items_by_shape = defaultdict(list)
    for item in items:
        items_by_shape[get_shape(item)].append(item)
    max_floats = PACK_FLOATS.get(template.device.type, PACK_FLOATS["cuda"])
    for group in items_by_shape.values():
        max_pack_size = max(1, max_floats // max(map(count_floats, group)))
        pack_count = math.ceil(len(group) / max_pack_size)
        pack_size = math.ceil(len(group) / pack_count)
        for start in range(0, len(group), pack_size):
            yield group[start : start + pack_size]


@torch.inference_mode()
def evaluate_signals(
    wiring: Wiring,
    weights: Sequence[Sequence[Arrays]],
    features: Sequence[Sequence[Features]],
    given: Sequence[np.ndarray] | None,
    rows: Sequence[np.ndarray],
    signals: Iterable[Signal],
    template: Tensor,
    build_network: Callable[..., Network] = Network,
) -> list[dict[Signal, np.ndarray]]:
    """Return each replica's `signals` on its `rows` as (row, feature), in evaluation mode and with any overrides.

    `weights` and `features` are by replica and position, and `given` has a matrix for each replica.
    """
    results: list[dict[Signal, np.ndarray]] = [{} for _ in rows]
    size_classes = [wiring.get_size_classes(replica_features) for replica_features in features]
    float_counts = [
        math.inf if wiring.levels else estimate_step_floats(wiring, *replica, EVALUATION_STEP_ROWS)
        for replica in zip(weights, features, strict=True)
    ]
    loader_class = UnitLoader if wiring.levels else BatchLoader
    for pack in split_into_packs(range(len(rows)), size_classes.__getitem__, float_counts.__getitem__, template):
        pack_features = [features[index] for index in pack]
        pack_weights = [weights[index] for index in pack]
        pack_given = given and [given[index] for index in pack]
        network = build_network(wiring, wiring.get_max_input_widths(pack_features), pack_weights, template)
        loader = loader_class(network, pack_features, pack_given, template, single_pass=True)
        padded_rows, _ = loader.pad([rows[index] for index in pack])
        for signal, pack_values in _evaluate_chunks(wiring, network, loader, padded_rows, signals).items():
            for index, values, replica_rows in zip(pack, pack_values, padded_rows, strict=True):
                results[index][signal] = loader.unpad(values, replica_rows, rows[index])
    return results


def _evaluate_chunks(
    wiring: Wiring, network: Network, loader: BatchLoader, padded_rows: np.ndarray, signals: Iterable[Signal]
) -> dict[Signal, np.ndarray]:
    """Run `network` on `padded_rows` chunk by chunk, and return each of `signals` as (replica, row, feature)."""
    results: dict[Signal, np.ndarray] = {}
    for chunk in loader.split_into_chunks(padded_rows):
        adapt_threads()
        activations = network.run(loader.load_batch(padded_rows[:, chunk], range(len(network.stacks)), overriding=True))
        for name, kind in signals:
            values = activations.get_net_signal(wiring.positions[name], kind).mT.cpu().numpy()
            if (name, kind) not in results:
                results[name, kind] = allocate_array((*padded_rows.shape, values.shape[2]), values.dtype)
            results[name, kind][:, chunk] = values
    return results
