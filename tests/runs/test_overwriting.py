"""The manifest that decides which files an output may replace."""

from pathlib import Path

import pytest

from taskgraph import SpecError
from taskgraph.storage.overwriting import OutputFiles


@pytest.fixture
def output(tmp_path):
    files = OutputFiles([tmp_path / "a.txt", tmp_path / "nested" / "ü.txt"], "report")
    files.write([b"a", b"b"])
    return files


def read_contents(output):
    return [path.read_bytes() for path in output.paths]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda output: output.paths[1].write_bytes(b"B"), "modified"),
        (lambda output: output.paths[1].chmod(0o444), "read-only"),
        (lambda output: output.manifest_path.unlink(), "not recorded"),
        (lambda output: output.manifest_path.write_bytes(b"\xff["), "not recorded"),
    ],
)
def test_conflict_changes_no_file(output, change, message):
    change(output)
    before = read_contents(output)
    with pytest.raises(SpecError, match=message):
        output.write([b"c", b"d"])
    assert read_contents(output) == before


def test_concurrent_edit_is_kept(output):
    with pytest.raises(SpecError, match="modified"), output.replace() as temporary_paths:
        for path in temporary_paths:
            path.write_bytes(b"new")
        output.paths[0].write_bytes(b"edited")
    assert read_contents(output) == [b"edited", b"b"]
    assert not list(output.paths[0].parent.rglob("*.part"))


def test_interrupted_write_is_repeatable(output, monkeypatch):
    replace = Path.replace

    def interrupt_last_rename(source, target):
        if target == output.paths[1]:
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_last_rename)
        output.write([b"c", b"d"])
    assert read_contents(output) == [b"c", b"b"]
    output.write([b"e", b"f"])
    assert read_contents(output) == [b"e", b"f"]


def test_empty_file_is_replaced(tmp_path):
    path = tmp_path / "empty.csv"
    path.touch()
    OutputFiles([path], "predictions").write([b"a"])
    assert path.read_bytes() == b"a"
