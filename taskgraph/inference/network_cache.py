"""Cache networks between calls, since stacking their weights takes longer than predicting a few rows."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from taskgraph.models.network import Network
from taskgraph.models.weight_specs import Arrays, InputWidths
from taskgraph.models.wiring import Wiring


class NetworkCache:
    """A memoized `Network` constructor. Weights are compared by identity, so they must not be mutated."""

    def __init__(self) -> None:
        self._networks: dict[Hashable, tuple[Network, object]] = {}

    def __call__(
        self,
        wiring: Wiring,
        input_widths: Sequence[InputWidths],
        weights: Sequence[Sequence[Arrays]],
        prototype: Tensor,
    ) -> Network:
        """Return the network for these arguments. `weights` are by replica and net, and are validated on first use."""
        key = wiring.shape, tuple(input_widths), tuple(id(arrays) for replica in weights for arrays in replica)
        if key not in self._networks:
            for replica in weights:
                for net, widths, arrays in zip(wiring.nets.values(), input_widths, replica, strict=True):
                    net.learner.check_saved_weights(widths, arrays)
            # The weights are kept alive, so that no id is reused.
            self._networks[key] = Network(wiring, input_widths, weights, prototype), weights
        return self._networks[key][0]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Make a copy start empty, since its weights have other identities."""
        return NetworkCache, ()
