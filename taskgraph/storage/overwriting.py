"""Write output files so that they replace only unmodified earlier outputs.

Each output has a manifest, a hidden file beside it that lists the SHA-256 digests of the files that were written. An
existing file is replaced only if the manifest lists its digest. Nothing is inferred from its name or its contents.
"""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, ValidationError

from taskgraph.diagnostics import make_error
from taskgraph.storage.atomic_write import get_temporary_path, write_file

MANIFEST_SUFFIX = ".taskgraph"


class Manifest(BaseModel):
    """What was written, with `digests` keyed by each file's path relative to the manifest."""

    model_config = ConfigDict(defer_build=True)

    kind: str
    run_ids: list[str] = []
    digests: dict[str, list[str]] = {}


class OutputFiles:
    """The files that one command writes, which are checked and replaced together.

    `paths[0]` names the manifest, and the other paths must be in or below its directory. `kind` names the output in
    messages, as in "drawing", and an output replaces only one of the same kind. If `run_ids` is not empty, the earlier
    output must also share one of them.
    """

    def __init__(self, paths: Sequence[Path], kind: str, run_ids: Sequence[str] = ()) -> None:
        self.paths = paths
        self.kind = kind
        self.run_ids = run_ids
        self.manifest_path = paths[0].with_name(f".{paths[0].name}{MANIFEST_SUFFIX}")

    def check_replaceable(self) -> None:
        """Raise `SpecError` if writing would destroy anything but an unmodified earlier output."""
        manifest = self._read_manifest()
        for path in self.paths:
            if reason := self._find_conflict(path, manifest):
                message = f"the {self.kind} would replace {path}, which {reason}"
                raise make_error(message, hint="choose another name, or first move or delete what is there")

    @contextmanager
    def replace(self, check: bool = True) -> Iterator[list[Path]]:
        """Yield a temporary path to write for each of `paths`, and move the files into position on success.

        With `check`, the targets are checked first, and again afterwards in case one has changed meanwhile.
        """
        if check:
            self.check_replaceable()
        targets = [path.resolve() for path in self.paths]
        temporary_paths = [get_temporary_path(target) for target in targets]
        try:
            for target in targets:
                target.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_paths
            if check:
                self.check_replaceable()
            self._write_manifest(temporary_paths)
            for temporary_path, target in zip(temporary_paths, targets, strict=True):
                temporary_path.replace(target)
        finally:
            for temporary_path in temporary_paths:
                temporary_path.unlink(missing_ok=True)

    def write(self, contents: Sequence[bytes], check: bool = True) -> None:
        """Write each of `contents` to the corresponding path, as `replace` does."""
        with self.replace(check) as temporary_paths:
            for temporary_path, content in zip(temporary_paths, contents, strict=True):
                temporary_path.write_bytes(content)

    def _find_conflict(self, path: Path, manifest: Manifest) -> str | None:
        """Return why `path` must not be replaced, or None if it may be."""
        if not path.exists():
            return None
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return "is not a regular file"
        if not status.st_mode & stat.S_IWUSR:
            return "is read-only"
        if not status.st_size:
            return None
        digests = manifest.digests.get(self._get_key(path))
        if manifest.kind != self.kind or not digests:
            return "is not recorded as an earlier output of this command"
        if _compute_digest(path) not in digests:
            return "has been modified since taskgraph wrote it"
        if self.run_ids and set(self.run_ids).isdisjoint(manifest.run_ids):
            return f"belongs to the {self.kind} of another run"
        return None

    def _read_manifest(self) -> Manifest:
        try:
            return Manifest.model_validate_json(self.manifest_path.read_bytes())
        except FileNotFoundError, NotADirectoryError, ValidationError:
            return Manifest(kind=self.kind)

    def _write_manifest(self, temporary_paths: Sequence[Path]) -> None:
        """Record the new digests beside those of the files to be replaced, so an interrupted write can be repeated."""
        digests = self._read_manifest().digests
        for path, temporary_path in zip(self.paths, temporary_paths, strict=True):
            versions = [temporary_path, path] if path.exists() else [temporary_path]
            digests[self._get_key(path)] = sorted({_compute_digest(version) for version in versions})
        manifest = Manifest(kind=self.kind, run_ids=list(self.run_ids), digests=digests)
        write_file(self.manifest_path, manifest.model_dump_json(indent=1).encode())

    def _get_key(self, path: Path) -> str:
        """Return the relative path of `path` as ASCII, since a file name need not be valid Unicode."""
        return quote(os.fsencode(path.relative_to(self.manifest_path.parent).as_posix()))


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
