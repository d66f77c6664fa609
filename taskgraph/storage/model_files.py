"""Save and load trained models as JSON and arrays. Nothing is pickled, since people share run directories."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from taskgraph.data.randomness import compute_digest
from taskgraph.data.replica import ReplicaId
from taskgraph.features.blocks import BlockLayout, BlockLayouts
from taskgraph.features.profiles import BlockProfile, Profiles, profile_block
from taskgraph.features.sources.source_registry import get_file_option
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.options.option_model import resolve_choice
from taskgraph.graph.options.source_options import SOURCES, InputSource
from taskgraph.graph.plan import DataSpec
from taskgraph.graph.registry import CustomSource
from taskgraph.models.trained_model import Architecture, Member
from taskgraph.schema import to_saved_dict
from taskgraph.storage.architecture_file import dump_architecture
from taskgraph.storage.atomic_write import write_file
from taskgraph.storage.migration import migrate_member
from taskgraph.storage.run_record import PARTIAL_SUFFIX, RunRecord, verify_array_file
from taskgraph.storage.serialization import read_file
from taskgraph.tables.conventions import ReadConventions
from taskgraph.tables.file_access import find_files, split_archive_path

ARCHITECTURE_FILE = "architecture.json"
FEATURES_FILE = "features.json"
FILES_DIRECTORY = "files"
MIN_LINKED_BYTES = 1 << 26  # a file this large, such as word vectors, is hard-linked instead of copied if possible


def get_model_file_name(replica_id: ReplicaId) -> str:
    """Return the name of the file that holds the weights and states of `replica_id`."""
    return f"fold{replica_id.fold}-seed{replica_id.seed}-member{replica_id.member}.safetensors"


def get_candidate_directory(models: str, candidate: int) -> str:
    """Return the subdirectory of a variant's `models` directory that describes one `candidate` of `choose`."""
    return f"{models}/candidate{candidate}"


def read_member(
    run_directory: Path, record: RunRecord, variant: str, replica_id: ReplicaId, architecture: Architecture
) -> Member:
    """Load and verify the model of `replica_id` in `variant`, and migrate it to the current format."""
    path = verify_array_file(
        run_directory, f"{record.variants[variant].models}/{get_model_file_name(replica_id)}", record
    )
    return migrate_member(read_file(path, Member), architecture, record.format)


def collect_layouts(data: VariantData, architecture: Architecture) -> BlockLayouts:
    """Return the layouts of the blocks in `data` that the nets of `architecture` read."""
    keys = dict.fromkeys(key for net in architecture.nets.values() for key in net.inputs.inputs)
    return {key: [BlockLayout.from_block(block) for block in data.blocks[key]] for key in keys}


def get_relative_join_paths(data: DataSpec) -> list[str]:
    """Return the paths of the files that `data` joins, relative to its table."""
    return [Path(os.path.relpath(join.file, split_archive_path(data.file)[0].parent)).as_posix() for join in data.joins]


def write_description(data: VariantData, architecture: Architecture, run_directory: Path, models: str) -> list[str]:
    """Write what a variant's models share to the subdirectory `models`, and copy the files that its sources read.

    Return the paths of all these files, relative to `run_directory`.
    """
    data_spec = data.plan.data
    written: list[str] = []
    copies: dict[str, str] = {}  # by a path in the spec: that of its copy in the run directory

    def describe_layout(layout: BlockLayout) -> dict[str, Any]:
        """Return the entry of `layout` in features.json, and copy any file or directory that its source names."""
        source = layout.source and {"kind": layout.source.kind, **layout.source.model_dump()}
        option = get_file_option(layout.source)
        if source and option:
            original = data_spec.directory / Path(source[option]).expanduser()
            if option == "file":
                original = find_files(data_spec.directory / source[option], None)[0]
            if option == "file" or original.is_dir():  # a model that is not a directory comes from the hub
                copies[source[option]] = (
                    f"{FILES_DIRECTORY}/{compute_digest(source[option])[:8]}/{original.name or option}"
                )
                written.extend(_copy_into_run(original, run_directory, copies[source[option]]))
        return {
            "kind": layout.kind,
            "source": source,
            "columns": layout.columns,
            "names": list(layout.names),
            "settings": layout.settings,
        }

    layouts = collect_layouts(data, architecture)
    features = {
        "folds": [fold.name for fold in data.dataset.folds],
        "members": data.member_count,
        "joins": get_relative_join_paths(data_spec),
        "inputs": {key: list(map(describe_layout, layouts[key])) for key in layouts},
        "profiles": {
            key: [to_saved_dict(profile_block(block, data.texts)) for block in data.blocks[key]] for key in layouts
        },
        "files": copies,
        "conventions": to_saved_dict(data.dataset.conventions.drop_defaults()),
    }
    write_file(run_directory / models / FEATURES_FILE, json.dumps(features).encode())
    write_file(run_directory / models / ARCHITECTURE_FILE, dump_architecture(architecture))
    return [f"{models}/{ARCHITECTURE_FILE}", f"{models}/{FEATURES_FILE}", *written]


def read_layouts(inputs: Mapping[str, list[dict[str, Any]]]) -> BlockLayouts:
    """Return the layouts in `inputs`, which is that entry of features.json."""
    sources: list[type[InputSource]] = [*SOURCES, CustomSource]
    return {
        key: [
            BlockLayout(
                entry["kind"],
                entry["source"] and resolve_choice(entry["source"], sources),
                tuple(entry["columns"]),
                entry["names"],
                entry.get("settings", {}),
            )
            for entry in entries
        ]
        for key, entries in inputs.items()
    }


def read_profiles(descriptions: Iterable[Mapping[str, Any]]) -> Profiles:
    """Return the profiles in the parsed features.json files `descriptions`. Formats 1 to 4 have none."""
    profiles = {key: value for description in descriptions for key, value in description.get("profiles", {}).items()}
    return TypeAdapter(dict[str, list[BlockProfile]]).validate_python(profiles)


def read_conventions(description: Mapping[str, Any]) -> ReadConventions | None:
    """Return the conventions in the parsed features.json `description`. Formats 1 to 4 have none."""
    return TypeAdapter[ReadConventions | None](ReadConventions | None).validate_python(description.get("conventions"))


def _copy_into_run(original: Path, run_directory: Path, name: str) -> Iterator[str]:
    """Copy the file or directory `original` to `name` in `run_directory`, without hidden files. Yield their paths."""
    for file in sorted(original.rglob("*")) if original.is_dir() else [original]:
        relative_path = file.relative_to(original)
        if not file.is_file() or any(part.startswith(".") for part in relative_path.parts):
            continue
        target = run_directory / name / relative_path
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
            if file.stat().st_size > MIN_LINKED_BYTES:
                with suppress(OSError):
                    temporary_path.hardlink_to(file.resolve())
            if not temporary_path.exists():
                shutil.copyfile(file, temporary_path)
            temporary_path.replace(target)
        yield target.relative_to(run_directory).as_posix()
