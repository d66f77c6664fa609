"""The device and the cores that a run may use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from taskgraph.diagnostics import make_error
from taskgraph.runtime.resources import count_usable_cores
from taskgraph.runtime.threads import get_planned_thread_count, use_threads


@dataclass(frozen=True)
class ComputeResources:
    """The values of `--jobs` and `--device`. None selects the default."""

    jobs: int | None = None
    device: str | None = None

    @contextmanager
    def activate(self) -> Iterator[str]:
        """Configure torch's threads and the GPU, and yield the name of the device."""
        from taskgraph.runtime.gpu import configure_gpu

        thread_count = self.jobs or min(get_planned_thread_count(), count_usable_cores())
        device = resolve_device(self.device)
        with use_threads(thread_count, is_fixed=bool(self.jobs)), configure_gpu(device):
            yield device


_current_resources: ContextVar[ComputeResources | None] = ContextVar("current_resources", default=None)


@contextmanager
def use_resources(resources: ComputeResources | None) -> Iterator[None]:
    """Make `resources` current without importing torch, which a source needs only if it has something to encode."""
    with _current_resources.set(resources):
        yield


def get_current_resources() -> ComputeResources:
    """Return the resources that `use_resources` set, or the defaults."""
    return _current_resources.get() or ComputeResources()


def list_available_devices() -> list[str]:
    """Return the device names that `--device` accepts on this machine, except "auto"."""
    import torch

    if not torch.cuda.is_available():
        return ["cpu"]
    return ["cpu", "cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def resolve_device(name: str | None) -> str:
    """Return the device called `name`. For None or "auto", prefer a GPU."""
    devices = list_available_devices()
    if name is None or name == "auto":
        return "cuda" if "cuda" in devices else "cpu"
    if name not in devices:
        raise make_error(f"there is no device `{name}`", hint=f"choose from auto, {', '.join(devices)}")
    return name
