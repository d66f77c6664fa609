"""Finds the image and audio files that the cells of a column name."""

import hashlib
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from taskgraph.diagnostics import Span, SpecError, make_error
from taskgraph.graph.options.source_options import Audio, Embed, Image, InputSource
from taskgraph.tables.columns import Column
from taskgraph.tables.file_access import translate_read_errors
from taskgraph.tables.size_limits import MAX_MEDIA_FILE_BYTES

MediaModality = Literal["image", "audio"]

# Some of these cannot be decoded. They are listed so that their names are not taken for text.
MEDIA_SUFFIXES: dict[MediaModality, str] = {
    "image": "jpg jpeg jfif png tif tiff bmp gif webp avif jp2 pgm ppm heic dcm",
    "audio": "wav flac mp3 ogg opus aif aiff au sph m4a mp4 aac wma",
}


@dataclass(frozen=True)
class MediaFile:
    """An image or audio file. Files with the same content are equal."""

    path: Path = field(compare=False)
    digest: bytes

    def check_unchanged(self) -> None:
        """Raise if the content of the file no longer has `digest`."""
        if _hash_file(self.path, None) != self.digest:
            raise make_error(f"{self.path} has changed since the table was read", hint="start again")


def infer_modality(column: Column) -> MediaModality | None:
    """Return the modality whose extensions more than half of the filled cells of `column` have, if any."""
    cells = [cell.lower() for cell in column.to_strings() if cell]
    for modality, suffixes in MEDIA_SUFFIXES.items():
        extensions = tuple(f".{suffix}" for suffix in suffixes.split())
        if sum(cell.endswith(extensions) for cell in cells) > len(cells) / 2:
            return modality
    return None


def get_source_modality(source: InputSource, column: Column) -> MediaModality | None:
    """Return the modality of the files that `source` reads from `column`, or None if it reads no files."""
    match source:
        case Embed():
            return infer_modality(column)
        case Image():
            return "image"
        case Audio():
            return "audio"
    return None


def resolve_media_files(
    column: Column, cells: Sequence[str], directories: Sequence[Path], modality: MediaModality, span: Span | None
) -> list[MediaFile | None]:
    """Return the file that each of `cells` names, or None for a blank. Raise if a file is missing.

    A path is relative to the directory of the file that its row of `column` came from, or else to one of `directories`.
    """
    paths: dict[int, Path] = {}
    missing_paths: dict[int, Path] = {}
    for row, cell in enumerate(cells):
        if not cell:
            continue
        name = os.path.expanduser(cell.replace("\\", "/"))
        # Cells are in NFC, and an archive that was made on a Mac has names in NFD.
        spellings = (name, unicodedata.normalize("NFD", name))
        base_directories = filter(None, [column.locations.get_directory(row), *directories])
        candidates = [directory / spelling for directory in base_directories for spelling in spellings]
        if path := next(filter(os.path.isfile, candidates), None):
            paths[row] = path.absolute()
        else:
            missing_paths[row] = candidates[0]
    if missing_paths:
        row = min(missing_paths)
        message = f'there is no {modality} file "{cells[row]}" ({column.locations[row]})'
        if len(missing_paths) > 1:
            message += f", nor for {len(missing_paths) - 1:,} more of the rows"
        raise make_error(message, span, _build_missing_file_hint(missing_paths[row]))

    files: dict[Path, MediaFile] = {}
    for row, path in paths.items():
        if path not in files:
            try:
                files[path] = MediaFile(path, _hash_file(path, span))
            except SpecError as error:
                (diagnostic,) = error.diagnostics
                raise make_error(f"{diagnostic.message} ({column.locations[row]})", span, diagnostic.hint) from None
    return [files[paths[row]] if row in paths else None for row in range(len(cells))]


def _build_missing_file_hint(path: Path) -> str:
    """Suggest a file that differs from `path` only in extension or letter case, or else say where it was expected."""
    siblings = sorted(path.parent.glob("*")) if os.path.isdir(path.parent) else []
    for sibling in siblings:
        if sibling.stem.casefold() == path.stem.casefold() and sibling.is_file():
            return f'the directory has "{sibling.name}": write its name in full'
    return f"paths are relative to the table, so it would be {path.absolute()}; leave a cell blank if it has no file"


def _hash_file(path: Path, span: Span | None) -> bytes:
    """Return the SHA-256 digest of the file `path`. Raise if it is larger than the limit."""
    with translate_read_errors(path, span), path.open("rb") as file:
        size = path.stat().st_size
        if size > MAX_MEDIA_FILE_BYTES:
            message = f"{path} has {size / 1e9:.1f} GB; the limit is {MAX_MEDIA_FILE_BYTES / 1e9:.0f} GB"
            raise make_error(message, span, "save it smaller, or in parts with a row for each")
        return hashlib.file_digest(file, "sha256").digest()
