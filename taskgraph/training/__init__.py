"""Training of compiled nets: phases, packs of replicas, the optimizer, constraints, early stopping and checkpoints.

Start at `trainer.Trainer`. Throughout the package, a net's `position` is its index in `Phase.active_nets`, and a
`template` is a tensor that specifies the device and dtype.
"""
