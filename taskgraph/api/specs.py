"""Read and format spec files."""

import shutil
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from taskgraph.graph.plan import Spec
from taskgraph.graph.spec import build_spec
from taskgraph.syntax.formatter import format_spec
from taskgraph.syntax.parser import read_source


def load_spec(
    path: str | PathLike[str], overrides: Sequence[str] = (), data: str | PathLike[str] | None = None
) -> Spec:
    """Read and validate the spec file at `path`.

    `overrides` are settings such as "train.epochs=5", and `data` replaces the spec's table.
    """
    path = Path(path)
    return build_spec(read_source(path), path.parent, overrides, Path(data) if data else None)


def format_file(path: str | PathLike[str], write: bool = True) -> bool:
    """Return whether the spec at `path` differs from the standard layout, and with `write`, reformat it.

    CRLF line endings are preserved.
    """
    source = read_source(Path(path))
    formatted = format_spec(source)
    if write and formatted != source.text:
        target = Path(path).resolve()
        with TemporaryDirectory(dir=target.parent) as directory:  # a failed write must not destroy the spec
            temporary_path = Path(directory, target.name)
            newline = "\r\n" if b"\r\n" in target.read_bytes() else "\n"
            temporary_path.write_text(formatted, encoding="utf-8", newline=newline)
            shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    return formatted != source.text
