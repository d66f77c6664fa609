"""Create and lock a run directory, and check that an existing one holds the same run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from taskgraph.diagnostics import format_list, make_error
from taskgraph.storage.fingerprint import find_comparison_obstacle
from taskgraph.storage.run_record import RECORD_FILE, SPEC_FILE, RunRecord

LOCK_FILE = ".lock"
LOCK_TIMEOUT_SECONDS = 1  # the workers of a killed run take a moment to exit


def create_run_directory(spec_name: str) -> Path:
    """Create and return runs/NAME-N, with the stem of `spec_name` and the first unused number."""
    for number in count(1):
        path = Path("runs", f"{Path(spec_name).stem}-{number}")
        with suppress(FileExistsError):
            Path("runs").mkdir(exist_ok=True)
            path.mkdir()
            break
        if not Path("runs").is_dir():
            raise make_error("run directories go in runs/, which is a file here", hint="name a directory with --out")
    return path


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, which the operating system releases however the process ends."""
    if directory.exists() and not (directory / RECORD_FILE).exists():
        is_empty = directory.is_dir() and all(path.name.startswith(".") for path in directory.iterdir())
        if not is_empty and not (directory / RECORD_FILE).exists():  # another process may have started meanwhile
            message = f"{directory} already exists, and is not a run directory"
            raise make_error(message, hint="choose another --out, or give none")
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(LOCK_TIMEOUT_SECONDS)
    except Timeout:
        message = f"another process is running in {directory}"
        raise make_error(message, hint="wait for it, or choose another --out") from None
    try:
        yield
    finally:
        lock.release()


def check_same_run(directory: Path, saved: RunRecord, requested: RunRecord) -> None:
    """Raise `SpecError` unless the run `saved` in `directory` can be resumed or reused as the `requested` one."""
    difference = next(_iter_differences(directory, saved, requested), None)
    if difference:
        state = "a finished" if saved.finished else "an unfinished"
        hint = "choose another --out" + ("" if saved.finished else ", or undo the change to resume it")
        hint += "; to start over, delete the directory"
        raise make_error(f"{directory} holds {state} run {difference}", hint=hint)


def _iter_differences(directory: Path, saved: RunRecord, requested: RunRecord) -> Iterator[str]:
    """Yield a phrase for each way in which `saved` differs from `requested`. Only the first is meaningful."""
    if saved.checksums.get(SPEC_FILE) != requested.checksums[SPEC_FILE]:
        yield f"of a different spec (see {directory / SPEC_FILE})"
    if saved.overrides != requested.overrides:
        yield f"with different settings ({format_list(saved.overrides) or 'none'})"
    if list(saved.variants) != list(requested.variants):
        yield f"of different variants ({format_list(saved.variants)})"
    for name, variant in saved.variants.items():
        if variant.data_hash != requested.variants[name].data_hash:
            yield f"on different data: {variant.table}, or a file or encoder that is read with it, has changed"
    fingerprints = {(code.kind, code.name): code.fingerprint for code in requested.registered}
    for code in saved.registered:
        fingerprint = fingerprints.get((code.kind, code.name), "")
        if obstacle := find_comparison_obstacle(code.fingerprint, fingerprint):
            yield f"whose {code.kind} `{code.name}` cannot be compared, since {obstacle}"
        elif code.fingerprint != fingerprint:
            yield f"with different code for the {code.kind} `{code.name}`"
    if saved.precision != requested.precision:
        yield f"in a different precision ({saved.precision})"
    if not saved.finished:
        if saved.format != requested.format:
            yield "begun by an earlier taskgraph"
        version = saved.versions.get("taskgraph-dsl")
        if version != requested.versions["taskgraph-dsl"]:
            yield f"begun by taskgraph {version}"
