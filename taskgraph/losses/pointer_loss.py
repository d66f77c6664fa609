"""`loss = pointer` and `loss = tree`."""

from typing import override

from taskgraph.losses.base_loss import add_loss
from taskgraph.losses.cross_entropy import CrossEntropyLoss


@add_loss
class PointerLoss(CrossEntropyLoss):
    """Selects another row of the unit. It is trained as cross-entropy over the signed distances to that row."""

    name = "pointer"
    target_kind = "pointer"
    estimates_mean = False

    @override
    def resolve_name(self, class_count: int) -> str:
        return CrossEntropyLoss.name


@add_loss
class TreeLoss(PointerLoss):
    """A pointer whose predictions are decoded as one tree for each unit."""

    name = "tree"
    decodes_tree = True
