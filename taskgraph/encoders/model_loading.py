"""Loads a model with transformers: never its own code, and never with weights that its files lack."""

import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from taskgraph.diagnostics import format_list
from taskgraph.encoders.model_checkpoint import ModelCheckpoint

# torch compiles a kernel for each shape of batch. Caching the default 1,024 takes over 1.5 GiB, and is no faster.
KERNEL_CACHE_CAPACITIES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}


def prepare_transformers() -> None:
    """Limit the kernel caches, and turn off the logging and the side effects of transformers."""
    for variable, capacity in KERNEL_CACHE_CAPACITIES.items():
        os.environ.setdefault(variable, capacity)
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or loading may open a pull request on the hub
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_component(checkpoint: ModelCheckpoint, auto_class: Any, **options: Any) -> Any:
    """Load a part of `checkpoint` with an `auto_class` of transformers, such as `AutoTokenizer`."""
    prepare_transformers()
    location = checkpoint.location
    return auto_class.from_pretrained(location, revision=checkpoint.commit, trust_remote_code=False, **options)


def load_config(checkpoint: ModelCheckpoint) -> Any:
    """Load the configuration in `checkpoint`, without its weights."""
    return load_component(checkpoint, transformers.AutoConfig)


def load_tokenizer(checkpoint: ModelCheckpoint, **options: Any) -> Any:
    """Load the tokenizer in `checkpoint`. Refuse the empty one that transformers makes if its files are missing."""
    tokenizer = load_component(checkpoint, transformers.AutoTokenizer, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1 and checkpoint.preprocessing_version > 1:
        raise checkpoint.make_error("has no vocabulary", "save its tokenizer in the same directory")
    return tokenizer


def load_model(checkpoint: ModelCheckpoint) -> tuple[Any, dict[str, Tensor]]:
    """Return the model in `checkpoint`, frozen and in float32, and the weights that its files lack, by name."""
    options = {"weights_only": True, "dtype": torch.float32, "output_loading_info": True}
    with torch.random.fork_rng(devices=[]):  # runs of format 1 were trained with these draws for missing weights
        torch.manual_seed(0)
        model, loading_info = load_component(checkpoint, transformers.AutoModel, **options)
    weights = model.requires_grad_(False).eval().state_dict(keep_vars=True)
    return model, {name: weights[name] for name in sorted(loading_info["missing_keys"])}


def check_missing_weights(
    checkpoint: ModelCheckpoint, missing_weights: dict[str, Tensor], compute_output: Callable[[], Tensor]
) -> None:
    """Raise an error if the result of `compute_output` has a gradient for any of `missing_weights`."""
    parameters = {name: tensor for name, tensor in missing_weights.items() if isinstance(tensor, nn.Parameter)}
    if not parameters or checkpoint.preprocessing_version == 1:
        return
    for parameter in parameters.values():
        parameter.requires_grad_()
    with torch.enable_grad():
        total = compute_output().sum()
        if total.requires_grad:
            total.backward()
    for parameter in parameters.values():
        parameter.requires_grad_(False)
    if used_names := [name for name, parameter in parameters.items() if parameter.grad is not None]:
        hint = "its features would be random; download it again, or save it with the class that its config.json names"
        raise checkpoint.make_error(f"lacks the weights {format_list(used_names, 3)}", hint)
