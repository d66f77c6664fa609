"""The final state of a constraint. It is separate from the gate, so that reading results does not import torch."""

from dataclasses import dataclass

from taskgraph.schema import saved_as


@saved_as(
    "GateRecord", pretrained="initial_loss", reference="reference", loss="loss", steps="steps", accepted="accepted"
)
@dataclass(frozen=True)
class GateRecord:
    """A constraint's state after a phase. All losses are measured on the rows that `gate_on` selects."""

    initial_loss: float  # when the constraint took effect
    reference: float  # the loss that `epsilon` multiplies
    loss: float  # at the best epoch
    steps: int  # training steps since the constraint took effect
    accepted: int  # those of `steps` that were not reverted
