"""Tables and specs for the engine's tests, and the helpers through which those tests reach the engine's internals."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import nn

from taskgraph.data.replica import Replica
from taskgraph.diagnostics import Source
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.experiment import Experiment
from taskgraph.features.prepare import prepare_variants
from taskgraph.graph.options.node_options import TaskOptions
from taskgraph.graph.spec import build_spec
from taskgraph.models.layers import TrainingStep, apply_dropout
from taskgraph.runtime.devices import ComputeResources
from taskgraph.training.gate import Gate
from taskgraph.training.trainer import Trainer

ENFORCE_METHODS = get_args(TaskOptions.model_fields["enforce"].annotation)
TRAIN_OPTIONS = {
    "members": 1,
    "epochs": 4,
    "batch": 32,
    "optimizer": "adam(0.03)",
    "schedule": "constant",
    "patience": "inf",
}
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


def make_table(row_count=150, seed=0):
    """Simulate features x_* and z_*, labels a, b (binary), c (three classes), v and w (numeric), and uneven groups."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 4))
    z = rng.normal(size=(row_count, 3))
    noise = 0.4 * rng.normal(size=(5, row_count))
    groups = rng.integers(row_count // 4, size=row_count)
    return pd.DataFrame(
        {f"x_{index}": column for index, column in enumerate(x.T)}
        | {f"z_{index}": column for index, column in enumerate(z.T)}
        | {
            "g": [f"g{code}" for code in groups],
            "part": groups % 3,
            "a": np.where(x[:, 0] + noise[0] > 0, "yes", "no"),
            "b": np.where(x[:, 0] - x[:, 1] + z[:, 0] + noise[1] > 0, "yes", "no"),
            "c": np.digitize(x[:, 1] + z[:, 1] + noise[2], [-0.6, 0.6]).astype(str).astype(object) + "th",
            "v": 10 + 3 * (x[:, 2] + noise[3]),
            "w": x[:, 2] - 0.5 * x[:, 0] + noise[4],
        }
    )


def mask_values(frame, column, fraction, seed=0):
    """Return a copy of `frame` in which a random `fraction` of `column` is missing."""
    is_masked = np.random.default_rng(seed).random(len(frame)) < fraction
    return frame.assign(**{column: frame[column].mask(is_masked)})


def make_spec(
    body, data='group = "g", split = folds("part")', inputs='input x = "x_*"\ninput z = "z_*"', **train_options
):
    """Wrap the statements in `body` in a complete spec that sets every training option explicitly."""
    options = ", ".join(f"{name} = {value}" for name, value in (TRAIN_OPTIONS | train_options).items())
    return f'data "table.csv" {{ {data} }}\n{inputs}\ntrain {{ {options} }}\n{body}\n'


def _parse_spec(text, source):
    """Return the spec in `text` and its frame. `source` is a frame, or the directory that contains table.csv."""
    if isinstance(source, Path):
        return build_spec(Source("test.tg", text), source), None
    return build_spec(Source("test.tg", text), Path()), source


def run_experiment(text, source, output_directory, variants=(), jobs=1, precision=torch.float64, device="cpu"):
    """Run the spec in `text` on `source`, a frame or a directory, and return the results by variant."""
    spec, frame = _parse_spec(text, source)
    prepared = prepare_variants(spec, spec.select(variants), frame, machine=ComputeResources(device=device))
    experiment = Experiment(spec, *prepared)
    return experiment.run(out=output_directory, jobs=jobs, device=device, precision=precision).variants


class Study:
    """One variant with its trainer and its replicas, which are ordered by fold, seed and member.

    `replica_indices` selects a subset of the replicas. A method's `replica_index` indexes that subset, and its `after`
    is "start", the name of a stage, or None for the end of training.
    """

    def __init__(self, text, source, variant="base", replica_indices=None, precision=torch.float64):
        spec, frame = _parse_spec(text, source)
        (self.data,), _ = prepare_variants(spec, spec.select([variant]), frame)
        self.plan = self.data.plan
        self.labels = self.data.labels
        self.folds = self.data.dataset.folds
        self.variant = CompiledVariant(self.data)
        self.trainer = Trainer(self.data.blocks, torch.zeros((), dtype=precision))
        replica_ids = self.variant.replica_ids
        indices = replica_indices or range(len(replica_ids))
        self.replicas = [Replica(self.data.dataset, replica_ids[index]) for index in indices]
        self.phases = self.variant.training.phases
        self.nets = self.variant.training.nets
        self.all_rows = np.arange(len(self.data.dataset.groups))

    def train(self):
        self.trainer.train((phase, replica) for _, phase in self.phases for replica in self.replicas)
        return self

    def get_features(self, net, replica_index=0):
        """Return the input features of `net` for every row: the dense columns, then the sparse ones."""
        features = self.trainer.get_features(self.nets[net], self.replicas[replica_index])
        return np.hstack([features.dense, features.terms.toarray()])

    def is_sparse(self, net):
        features = self.trainer.get_features(self.nets[net], self.replicas[0])
        return sparse.issparse(features.terms) and features.terms.shape[1] > features.dense.shape[1]

    def get_label_weights(self, task, replica_index=0):
        """Return the weight of each row's label, which is 0 where the replica may not use the label."""
        return self.replicas[replica_index].get_targets(self.nets[task].supervision).weights[:, 0]

    def _find_phase(self, net, stage):
        """Return the last phase in which `net` is active, within `stage` unless that is None."""
        return [phase for name, phase in self.phases if net in phase.active_nets and stage in (None, name)][-1]

    def get_result(self, net, stage=None, replica_index=0):
        """Return the `FitResult` of the last phase in which `net` is active."""
        return self.trainer.results[self._find_phase(net, stage).key, self.replicas[replica_index]]

    def _get_nets_after(self, stage):
        if stage is None:
            return self.nets
        stage_names = ["start", *(planned.name for planned in self.plan.stages)]
        nets = {name: replace(net, trained_in="") for name, net in self.nets.items()}
        for stage_name, phase in self.phases:
            if stage_names.index(stage_name) <= stage_names.index(stage):
                nets |= {name: replace(nets[name], trained_in=phase.key) for name in phase.trained_nets}
        return nets

    def get_weights(self, net, after=None, replica_index=0):
        return self.trainer.get_weights(self._get_nets_after(after)[net], self.replicas[replica_index])

    def get_flat_weights(self, net, after=None, replica_index=0):
        weights = self.get_weights(net, after, replica_index)
        return np.concatenate([array.ravel() for _, array in sorted(weights.items())])

    def predict(self, net, after=None, replica_index=0, kind="prediction"):
        """Return the output of `net` for every row: one probability for two classes, and values standardized."""
        replicas = [self.replicas[replica_index]]
        (signals,) = self.trainer.evaluate(self._get_nets_after(after), replicas, [self.all_rows], [(net, kind)])
        return signals[net, kind]

    def sample_batches(self, net, stage=None, replica_index=0):
        """Return the rows of each training step, in one list for each epoch."""
        (fit,) = self.trainer.make_fits(self._find_phase(net, stage), [self.replicas[replica_index]])
        batch_size = fit.settings.batch_size
        epochs = [fit.sampler.sample_epoch() for _ in range(fit.settings.epochs)]
        return [np.split(rows, range(batch_size, len(rows), batch_size)) for rows in epochs]

    def get_out_of_fold_feed(self, net, source, stage, replica_index=0):
        """Return what `oof(source)` feeds to `net` in training, with NaN where it feeds the ordinary prediction."""
        nets = self._find_phase(net, stage).nets
        return self.trainer.compute_feed_overrides(nets, (source, "oof"), [self.replicas[replica_index]])[0]

    def patch_initial_weights(self, net, weights):
        """Return a context manager within which `net` is initialized with the arrays in `weights`."""
        original_get_weights = self.trainer.get_weights

        def get_weights(requested_net, replica, *args):
            arrays = original_get_weights(requested_net, replica, *args)
            if requested_net.trained_in or requested_net.name != net:
                return arrays
            return arrays | {name: np.reshape(values, arrays[name].shape) for name, values in weights.items()}

        return patch.object(self.trainer, "get_weights", get_weights)

    def build_torch_layers(self, net, after, replica_index):
        """Return the hidden layers, output layer and output bias of a `linear` or `mlp` net as torch modules.

        The first layer reads the features, then the feeds. Batch norm is in its initial state.
        """
        weights = self.get_weights(net, after, replica_index)
        tensors = {name: torch.tensor(array).double() for name, array in weights.items()}
        options = self.plan.nodes[net].options.net
        hidden = nn.Sequential()
        for index, width in enumerate(getattr(options, "widths", ())):
            hidden.append(_build_linear_layer(tensors, f"layer{index}"))
            if options.batchnorm:
                hidden.append(nn.BatchNorm1d(width).double())
            hidden.append(ACTIVATIONS[options.activation]())
        bias = nn.Parameter(tensors["prior"][:, 0]) if "prior" in tensors else None
        return hidden, _build_linear_layer(tensors, "out"), bias


def _build_linear_layer(tensors, prefix):
    """Build an `nn.Linear` from the `tensors` whose names start with `prefix`, or return None if there are none."""
    blocks = []
    for part in ("dense", "terms", "feeds", "weight"):
        block = tensors.get(f"{prefix}_{part}")
        if block is not None:
            blocks.append(block.T if part == "terms" else block)
    if not blocks:
        return None
    weight = torch.cat(blocks, 1)
    layer = nn.Linear(*weight.shape[::-1], bias=f"{prefix}_bias" in tensors)
    layer.weight = nn.Parameter(weight)
    if layer.bias is not None:
        layer.bias = nn.Parameter(tensors[f"{prefix}_bias"][:, 0])
    return layer


def make_linear_weights(dense=None, feeds=None, bias=None):
    """Return the arrays of a linear task, for `Study.patch_initial_weights`."""
    arrays = {"out_dense": dense, "out_feeds": feeds, "prior": bias}
    return {name: np.array(values, float) for name, values in arrays.items() if values is not None}


@contextmanager
def trace_gate_losses():
    """Remeasure each constrained loss before the first gated step and after every one.

    Yield a dict that is filled on exit. It maps (replica, task) to one list of losses for each phase.
    """
    losses_by_phase = {}
    original_init = Gate.__init__
    original_check = Gate.check

    def record_losses(gate, is_active=None):
        for index, (fit, losses) in enumerate(zip(gate.traced_fits, gate.measure_losses().tolist(), strict=True)):
            for task, loss in zip(fit.phase.constraints, losses, strict=True):
                history = losses_by_phase.setdefault((fit.replica, task), {}).setdefault(fit.phase.key, [])
                should_record = not history if is_active is None else is_active[index]
                if should_record:
                    history.append(loss)

    def init_and_record(gate, fits, *args, **kwargs):
        original_init(gate, fits, *args, **kwargs)
        gate.traced_fits = fits
        record_losses(gate)

    def check_and_record(gate, is_active, *args, **kwargs):
        original_check(gate, is_active, *args, **kwargs)
        record_losses(gate, is_active)

    trace = {}
    with patch.object(Gate, "__init__", init_and_record), patch.object(Gate, "check", check_and_record):
        yield trace
    trace |= {key: list(phases.values()) for key, phases in losses_by_phase.items()}


@contextmanager
def record_fit_objectives():
    """Yield a list that receives the tuple of objective tasks of each fit that is created."""
    objectives = []
    original_make_fits = Trainer.make_fits

    def make_fits(trainer, phase, replicas):
        objectives.extend([tuple(phase.objective)] * len(replicas))
        return original_make_fits(trainer, phase, replicas)

    with patch.object(Trainer, "make_fits", make_fits):
        yield objectives


def sample_dropout_masks(rate, width, row_count, step_count):
    """Return the factors by which dropout multiplies a layer's activations, with shape (step, neuron, row)."""
    keys = torch.tensor(np.random.default_rng(0).integers(1 << 62, size=(1, width)))
    ones = torch.ones(1, width, row_count, dtype=torch.float64)
    steps = [TrainingStep(torch.tensor(index), None) for index in range(step_count)]
    return np.stack([apply_dropout(ones, rate, keys, step)[0].numpy() for step in steps])
