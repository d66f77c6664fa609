"""GPU settings for torch."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def configure_gpu(device: str) -> Iterator[None]:
    """Make cuDNN deterministic and keep full float32 precision, if `device` is a GPU.

    By default cuDNN rounds float32 to TF32, and a run's test predictions would then differ from those of `predict`.
    """
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        if torch.device(device).type == "cuda":
            # `flags` raises an error if the user has set either precision.
            if cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32":
                stack.enter_context(cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
            stack.enter_context(warnings.catch_warnings())
            # An LSTM's weights are views of the optimizer's flat buffer, so cuDNN copies them for each call.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        yield
