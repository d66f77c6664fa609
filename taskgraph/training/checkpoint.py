"""Periodic checkpoints, with which an interrupted run loses little work and ends with the same results."""

import time
from typing import Any, Protocol

from taskgraph.training.fit import FitResult

SAVE_SECONDS = 15  # the minimum interval between saves
MAX_FAST_SAVE_SECONDS = 0.3  # a slower save, such as an encoder's, lengthens the interval in proportion


class CheckpointStore(Protocol):
    """Persistent storage of named values."""

    def save(self, name: str, value: Any) -> None:
        """Atomically store `value` under `name`, replacing any earlier value."""

    def load(self, name: str) -> Any:
        """Return the value stored under `name`, or None."""


class Checkpoint:
    """The results of the finished fits, by name, and the state of the pack in training.

    Each save appends the new results to `store` as one numbered part. Without a `store`, nothing is persisted.
    """

    def __init__(self, store: CheckpointStore | None) -> None:
        self.store = store
        self.finished: dict[str, FitResult] = {}
        self._unsaved: dict[str, FitResult] = {}
        self._part_count = 0
        self._last_save_time = time.monotonic()
        self._last_save_duration = 0.0
        while store and (results := store.load(f"finished{self._part_count}")) is not None:
            self.finished |= results
            self._part_count += 1
        self._pack_states = (store and store.load("pack")) or {}

    def add_result(self, fit_name: str, result: FitResult) -> None:
        """Record the `result` of a finished fit, to be written by the next `save`."""
        self.finished[fit_name] = result
        self._unsaved[fit_name] = result

    def get_pack_state(self, pack_name: str) -> Any:
        """Return the state that an earlier process saved for `pack_name`, or None."""
        return self._pack_states.get(pack_name)

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the last save."""
        interval = SAVE_SECONDS * max(1, self._last_save_duration / MAX_FAST_SAVE_SECONDS)
        return self.store is not None and time.monotonic() - self._last_save_time >= interval

    def save(self, pack_name: str = "", state: Any = None) -> None:
        """Write the unsaved results, and replace the saved pack with the `state` of `pack_name`."""
        assert self.store
        start_time = time.monotonic()
        if self._unsaved:
            self.store.save(f"finished{self._part_count}", self._unsaved)
            self._part_count += 1
            self._unsaved = {}
        self.store.save("pack", {pack_name: state})
        self._last_save_time = time.monotonic()
        self._last_save_duration = self._last_save_time - start_time
