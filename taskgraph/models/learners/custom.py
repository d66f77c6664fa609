"""Run a module from `taskgraph.register_net`, which is written for one model, for many stacked models."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, override

import torch
from torch import Tensor, nn

from taskgraph.diagnostics import Span, make_error
from taskgraph.graph import registry
from taskgraph.graph.plan import Task
from taskgraph.graph.registry import CustomNet
from taskgraph.models.layers import NetInputs, TrainingStep, Weights, apply_affine
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, NodeContext, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.weight_specs import SMALL_INIT_GAIN, Arrays, InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

WEIGHT_PREFIX = "module/"
# Torch's global generator, and a module whose weights are swapped, must serve one thread at a time.
_MODULE_LOCK = threading.RLock()


@add_learner
@saved_as("Custom", registered="registered_name", arguments="arguments", hidden="hidden")
@dataclass(frozen=True)
class CustomLearner(Learner):
    """A registered module from (row, feature) to (row, hidden)."""

    registered_name: str
    arguments: str  # JSON: the positional values and the named options
    hidden: int
    mixes_rows = True
    option_types: ClassVar = (CustomNet,)
    paddable: ClassVar = False
    replayable: ClassVar = False

    @override
    @classmethod
    def from_options(cls, options: CustomNet, context: NodeContext) -> Learner:
        node = context.node
        max_selected = node.options.select.top if isinstance(node, Task) and node.options.select else None
        block_widths = (sum(block.width for block in blocks) for blocks in context.input_blocks)
        input_width = sum(min(width, max_selected or width) for width in block_widths)
        input_width += sum(feed.width for feed in context.feeds)
        _build_module.cache_clear()  # a notebook may have changed what the same factory builds
        module = cls(options.name, options.arguments, 0)._get_template(input_width)
        output_width = _measure_output_width(module, input_width, node.options.get_span("net"))
        return cls(options.name, options.arguments, output_width)

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        specs = {
            _to_saved_name(name): WeightSpec(tuple(tensor.shape), is_trainable=tensor.requires_grad)
            for name, tensor in _get_float_state(self._get_template(sum(input_widths))).items()
        }
        if output_count:
            specs["out_weight"] = WeightSpec((output_count, self.hidden), SMALL_INIT_GAIN / self.hidden**0.5)
        return specs

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        """Return the weights as the module itself initializes them."""
        features = data.features
        input_width = features.dense.shape[1] + features.terms.shape[1] + sum(feed.width for feed in data.feeds)
        with _use_seed(int(data.rng.integers(1 << 62))):
            module = registry.call_registered("net", self.registered_name, input_width, self.arguments)
        if _measure_output_width(module, input_width, None) != self.hidden:
            raise make_error(
                f"the output width of the net `{self.registered_name}` follows its input width, which differs by fold",
                hint="end the module with a layer of fixed width",
            )
        state = _get_float_state(module)
        return {_to_saved_name(name): tensor.detach().float().numpy() for name, tensor in state.items()}

    @override
    def check_saved_weights(self, input_widths: InputWidths, saved_weights: Arrays) -> None:
        """Raise a `SpecError` if the module that is registered now has other shapes than `saved_weights`."""
        state = _get_float_state(self._get_template(sum(input_widths)))
        module_shapes = {_to_saved_name(name): tuple(tensor.shape) for name, tensor in state.items()}
        saved_shapes = {name: array.shape for name, array in saved_weights.items() if name.startswith(WEIGHT_PREFIX)}
        if module_shapes != saved_shapes:
            raise make_error(
                f"the net that is registered as `{self.registered_name}` does not fit the weights that were saved",
                hint="register the module that the run was trained with",
            )

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        seeds = get_keys(0, 1)[:, 0]
        net_count = len(seeds)
        parts = [inputs.dense, inputs.terms.to_dense(net_count) if inputs.terms else None, inputs.feeds]
        repeated_parts = [part.repeat_interleave(net_count // len(part), 0) for part in parts if part is not None]
        rows = torch.cat(repeated_parts, 1).mT  # (net, row, feature)
        is_training = step is not None
        with _MODULE_LOCK:
            module = self._get_template(rows.shape[2])
            state = {name: weights[_to_saved_name(name)] for name in _get_float_state(module)}
            if _supports_vmap(module, rows.shape[2], is_training) and not torch.compiler.is_exporting():
                hidden = _call_vmapped(module.train(is_training), state, rows)
            else:
                hidden = torch.stack(
                    [_call_one_net(module, state, rows, net_index, step, seeds) for net_index in range(net_count)]
                )
        hidden = hidden.mT.contiguous()
        if "out_weight" not in weights:
            return hidden, None
        return hidden, apply_affine(None, weights["out_weight"], hidden)

    def _get_template(self, input_width: int) -> nn.Module:
        """Return the cached module for `input_width` features, into which each net's weights are swapped."""
        factory = registry.require_registered("net", self.registered_name)
        return _build_module(factory, self.registered_name, self.arguments, input_width)


@lru_cache(maxsize=32)
def _build_module(factory: Callable[..., Any], name: str, arguments: str, input_width: int) -> nn.Module:
    """Build the net `name`. `factory` is in the cache key, since a notebook registers a name again after each edit."""
    with _use_seed(0), torch.inference_mode(False):
        module = registry.call_registered("net", name, input_width, arguments)
    if not isinstance(module, nn.Module):
        raise make_error(f"the net `{name}` gave a {type(module).__name__}", hint="return a torch.nn.Module")
    return module


def _get_float_state(module: nn.Module) -> dict[str, Tensor]:
    named_tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named_tensors if tensor.is_floating_point()}


def _to_saved_name(name: str) -> str:
    return WEIGHT_PREFIX + name.replace(".", "/")


def _measure_output_width(module: nn.Module, input_width: int, span: Span | None) -> int:
    """Call `module` on two rows of zeros. Raise a `SpecError` at `span` if it does not return a matrix."""
    with _use_seed(0), torch.no_grad():
        output = module.eval()(torch.zeros(2, input_width))
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 2:
        raise make_error(f"{type(module).__name__} does not give a matrix", span, "map (rows, width) to (rows, hidden)")
    return output.shape[1]


def _call_one_net(
    module: nn.Module, state: Weights, rows: Tensor, net_index: int, step: TrainingStep | None, seeds: Tensor
) -> Tensor:
    """Run the net at `net_index` on its unpadded `rows`, with a seed that depends only on the net and the `step`."""
    net_state = {name: tensor[net_index] for name, tensor in state.items()}
    if step is None:
        return torch.func.functional_call(module.eval(), net_state, rows[net_index].contiguous())
    row_count = rows.shape[1]
    if step.padding_mask is not None:
        replica_index = net_index * len(step.padding_mask) // len(rows)
        row_count = int(step.padding_mask[replica_index].sum())
    buffers = {name: tensor.clone() for name, tensor in net_state.items() if not tensor.requires_grad}
    with _use_seed(step.derive_seed(seeds[net_index]), rows.device):
        module.train(row_count > 1)  # batch normalization needs two rows for a variance
        unpadded_rows = rows[net_index, : max(row_count, 1)].contiguous()
        hidden = torch.func.functional_call(module, net_state | buffers, unpadded_rows)
    for name, buffer in buffers.items():
        net_state[name].copy_(buffer.detach())
    return nn.functional.pad(hidden, (0, 0, 0, rows.shape[1] - len(hidden)))


def _call_vmapped(module: nn.Module, state: Weights, rows: Tensor) -> Tensor:
    """Run all the nets of `state` in one call, on `rows`, which is (net, row, feature)."""

    def call_module(net_state: Any, net_rows: Tensor) -> Tensor:
        return torch.func.functional_call(module, net_state, net_rows)

    return torch.func.vmap(call_module)(state, rows.contiguous())


@lru_cache(maxsize=64)
def _supports_vmap(module: nn.Module, input_width: int, is_training: bool) -> bool:
    """Return False if `module` draws random numbers, updates running statistics or branches on its input."""
    if is_training and next(module.buffers(), None) is not None:
        return False
    state = {name: tensor.detach().expand(2, *tensor.shape) for name, tensor in _get_float_state(module).items()}
    try:
        with warnings.catch_warnings(action="error"):
            _call_vmapped(module.train(is_training), state, torch.zeros(2, 2, input_width))
    except RuntimeError, UserWarning:
        return False
    return True


@contextmanager
def _use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator for `device`, and restore its state afterwards."""
    if device is not None and device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    else:
        generator = torch.default_generator
    with _MODULE_LOCK:
        previous_state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(previous_state)
