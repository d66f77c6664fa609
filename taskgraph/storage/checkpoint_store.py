"""Store the checkpoints of an unfinished job."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taskgraph.storage.atomic_write import write_file
from taskgraph.storage.serialization import dumps, loads
from taskgraph.training.fit import FitResult
from taskgraph.training.gate_record import GateRecord

SUFFIX = ".safetensors"


def decode_checkpoint(content: bytes) -> Any:
    """Deserialize the checkpoint in `content`."""
    return loads(content, FitResult, GateRecord)


@dataclass(frozen=True)
class DirectoryStore:
    """The checkpoints of one job, each in a file of the directory `path`."""

    path: Path

    def save(self, name: str, value: Any) -> None:
        """Serialize `value` as the checkpoint `name`."""
        self.write(name, dumps(value))

    def load(self, name: str) -> Any:
        """Return the checkpoint `name`, or None if there is none."""
        path = self.path / f"{name}{SUFFIX}"
        return decode_checkpoint(path.read_bytes()) if path.exists() else None

    def write(self, name: str, content: bytes) -> None:
        """Save the serialized `content` as the checkpoint `name`."""
        write_file(self.path / f"{name}{SUFFIX}", content, durable=True)

    def read_all(self) -> dict[str, bytes]:
        """Return every serialized checkpoint by name."""
        return {path.stem: path.read_bytes() for path in self.path.glob(f"*{SUFFIX}")}

    def clear_if_damaged(self) -> None:
        """Delete all checkpoints if one is damaged, since each depends on the earlier ones. The job then restarts."""
        try:
            for path in self.path.glob(f"*{SUFFIX}"):
                decode_checkpoint(path.read_bytes())
        except ValueError, KeyError, TypeError:
            self.clear()

    def clear(self) -> None:
        """Delete all checkpoints."""
        shutil.rmtree(self.path, ignore_errors=True)
