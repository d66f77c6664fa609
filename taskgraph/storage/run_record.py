"""Read run.json, the index of a run directory, and verify files against it. This needs neither torch nor pandas.

The field names of the records are the keys in the file, and must not change.
"""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from taskgraph.diagnostics import Diagnostic, Source, SpecError, make_error
from taskgraph.graph import registry
from taskgraph.graph.plan import Spec
from taskgraph.graph.spec import build_spec

FORMAT_VERSION = 5
ARRAY_CHECKSUMS_FORMAT = 5  # the first format whose run.json has checksums of the models and the results
RECORD_FILE = "run.json"
SPEC_FILE = "spec.tg"
RESULTS_FILE = "results.safetensors"
PARTIAL_SUFFIX = ".part"  # ends the name of a file that is being written


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class VariantRecord(_Record):
    """The table of one variant, and the location of its models."""

    table: str  # the file's name
    data_hash: str
    models: str  # the directory of its models
    table_folder: str = ""  # relative to the run directory
    failure: str = ""  # why it has no usable models
    chosen: list[list[int]] = []  # with `choose`: the selected candidate, by fold and seed


class JobRecord(_Record):
    """The variants and replicas that one job trains together."""

    variants: tuple[str, ...]
    replica_ids: tuple[tuple[int, int, int], ...] = ()  # fold, seed, member
    threads: int


class RegisteredCode(_Record):
    """A registered net, source or loss that the spec uses."""

    kind: registry.Kind
    name: str
    fingerprint: str = ""  # of its code; format 1 has none


class RunRecord(_Record):
    """The contents of run.json."""

    format: int = Field(FORMAT_VERSION, ge=1, strict=True)
    finished: bool = False
    spec: str  # the original name of the spec's file
    spec_folder: str = ""  # relative to the run directory
    overrides: tuple[str, ...]
    precision: Literal["float32", "float64"]
    registered: list[RegisteredCode]
    versions: dict[str, str]
    variants: dict[str, VariantRecord]
    checksums: dict[str, str]  # by path relative to the run directory
    seconds: float = 0
    workers: int = 0
    jobs: list[JobRecord] = []  # while unfinished: a checkpoint is valid only for the job that wrote it


def read_record(directory: Path) -> RunRecord:
    """Read the run.json in `directory`. Raise `SpecError` if it is missing, damaged or in a newer format."""
    path = directory / RECORD_FILE
    if not path.is_file():
        raise make_error(
            f"{directory} is not a run directory: it has no {RECORD_FILE}", hint="give the directory that `run` wrote"
        )
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        is_newer = version > FORMAT_VERSION
    except ValueError, KeyError, TypeError, RecursionError:
        raise make_corruption_error(path) from None
    if is_newer:
        message = f"{directory} is in format {version}, and this taskgraph reads formats up to {FORMAT_VERSION}"
        raise make_error(message, hint="upgrade taskgraph to open it")
    try:
        record = RunRecord.model_validate(content)
    except ValidationError:
        raise make_corruption_error(path) from None
    paths = [*record.checksums, *(variant.models for variant in record.variants.values())]
    has_external_path = any(Path(name).anchor or ".." in Path(name).parts for name in paths)
    if not record.variants or has_external_path:
        raise make_corruption_error(path)
    # No older format has this checksum, so the format number was altered, which would skip the checks of array files.
    if record.format < ARRAY_CHECKSUMS_FORMAT and RESULTS_FILE in record.checksums:
        raise make_corruption_error(path)
    return record


def read_finished_record(directory: Path) -> RunRecord:
    """Read the run.json in `directory`, and raise `SpecError` unless the run is finished."""
    record = read_record(directory)
    if not record.finished:
        hint = f"if it is no longer running, run the same command with --out {directory} to finish it"
        raise make_error(f"the run in {directory} is not finished", hint=hint)
    return record


def load_saved_spec(directory: Path, record: RunRecord, settings: tuple[str, ...] = ()) -> Spec:
    """Compile the saved spec with the overrides of `record` and further `settings`. Its tables need not exist."""
    for code in record.registered:
        registry.require_registered(code.kind, code.name)
    text = verify_file(directory, SPEC_FILE, record).read_bytes().decode()
    placeholder_table = Path("table")  # each variant's recorded table replaces it below
    spec = build_spec(Source(record.spec, text), directory, [*record.overrides, *settings], placeholder_table)
    if not record.variants.keys() <= spec.plans.keys():
        raise make_corruption_error(directory / RECORD_FILE)
    tables = {name: Path(variant.table) for name, variant in record.variants.items()}
    plans = {
        name: replace(plan, data=replace(plan.data, file=tables.get(name, plan.data.file)))
        for name, plan in spec.plans.items()
    }
    return replace(spec, plans=plans)


def load_renamed_spec(
    directory: Path, record: RunRecord, settings: Sequence[str], warn: Callable[[list[Diagnostic]], None]
) -> Spec:
    """Compile the saved spec with `settings` that change display names, and pass their warnings to `warn`."""
    if not all(setting.lstrip().startswith("names.") for setting in settings):
        hint = 'only display names can change, as in --set names.hospdead="Death in hospital"'
        raise make_error("a run's scores hold only for the settings that it had", hint=hint)
    spec = load_saved_spec(directory, record, tuple(settings))
    warn([warning for warning in spec.warnings if warning.span and warning.span.source.text in settings])
    return spec


def verify_file(directory: Path, name: str, record: RunRecord) -> Path:
    """Return the path of the file `name` in `directory`, or raise if its checksum differs from that in `record`."""
    path = directory / name
    if not path.is_file() or compute_checksum(path) != record.checksums.get(name):
        raise make_corruption_error(path)
    return path


def verify_array_file(directory: Path, name: str, record: RunRecord) -> Path:
    """Return the path of the safetensors file `name`, or raise if it belongs to another run or replica.

    Before `ARRAY_CHECKSUMS_FORMAT`, such a file has only its internal checksum, which `read_file` verifies.
    """
    if record.format < ARRAY_CHECKSUMS_FORMAT:
        return directory / name
    return verify_file(directory, name, record)


def compute_checksum(content: Path | bytes) -> str:
    """Return the CRC-32 of `content`, which is bytes or a file, in hexadecimal."""
    if isinstance(content, bytes):
        return f"{zlib.crc32(content):08x}"
    total = 0
    with content.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return f"{total:08x}"


def make_corruption_error(path: Path) -> SpecError:
    """Return the error for a run directory in which `path` is modified or missing."""
    problem = "has changed since it was written" if path.exists() else "is missing"
    message = f"the run directory is damaged: {path} {problem}"
    return make_error(message, hint="copy the directory again from where it came, or train again with another --out")
