"""`image` and `audio`. Each file is decoded once, so that a damaged one is reported before any training."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, override

import numpy as np

from taskgraph.diagnostics import Diagnostic, SpecError, make_error
from taskgraph.features.blocks import Block, MediaBlock
from taskgraph.features.sources.base_source import FeatureSource
from taskgraph.graph.options.source_options import InputSource
from taskgraph.media.audio_files import AudioFile, check_audio
from taskgraph.media.image_files import IMAGE_VERSION, ImageFile, check_image, find_common_range
from taskgraph.schema import Settings
from taskgraph.tables.media_paths import MediaFile, MediaModality
from taskgraph.tables.table import Table

MAX_REPORTED_FILES = 5  # damaged files that one error names


class _MediaFileSource(FeatureSource[InputSource]):
    """One `MediaBlock` of the files that a column names. `embed` uses these classes too, with its own options."""

    modality: ClassVar[MediaModality]

    @override
    def build_blocks(self, table: Table, column: str, directory: Path, saved: Settings | None) -> list[Block]:
        span = self.options.get_span()
        files = table.read_media_files(column, self.modality, directory, span)
        if saved is None and not any(files):
            hint = f"write the name of each row's {self.modality} file"
            raise make_error(f'the column "{column}" is blank in every row', span, hint)
        items, settings = self._read_items(table, column, files, saved)
        values = np.array([items[file] if file else None for file in files], object)
        return [MediaBlock((), values, settings={"medium": self.modality} | settings)]

    @abstractmethod
    def _read_items(
        self, table: Table, column: str, files: Sequence[MediaFile | None], saved: Settings | None
    ) -> tuple[dict[MediaFile, MediaFile], Settings]:
        """Return the item that an encoder reads for each distinct one of `files`, and the settings to save."""

    def _check_files[T](
        self, table: Table, column: str, files: Sequence[MediaFile | None], check_file: Callable[[Path], T]
    ) -> dict[MediaFile, T]:
        """Return the result of `check_file` for each distinct one of `files`, or raise the errors of the first few."""
        locations = table.get_column(column).locations
        results: dict[MediaFile, T] = {}
        errors: dict[MediaFile, Diagnostic] = {}
        for row, file in enumerate(files):
            if not file or file in results or file in errors:
                continue
            try:
                results[file] = check_file(file.path)
            except SpecError as error:
                (cause,) = error.diagnostics
                file_name = table.read_keys(column)[row]
                message = f'the {self.modality} file "{file_name}" ({locations[row]}) {cause.message}'
                (errors[file],) = make_error(message, self.options.get_span(), cause.hint).diagnostics
                if len(errors) == MAX_REPORTED_FILES:
                    break
        if errors:
            raise SpecError(*errors.values())
        return results


class AudioSource(_MediaFileSource):
    """Recordings, each with the repairs that it needs."""

    modality = "audio"

    @override
    def _read_items(
        self, table: Table, column: str, files: Sequence[MediaFile | None], saved: Settings | None
    ) -> tuple[dict[MediaFile, MediaFile], Settings]:
        repairs_by_file = self._check_files(table, column, files, check_audio)
        return {file: AudioFile.from_file(file, repairs) for file, repairs in repairs_by_file.items()}, {}


class ImageSource(_MediaFileSource):
    """Images. Those with more than 8 bits share one range of values, which is chosen in training."""

    modality = "image"

    @override
    def _read_items(
        self, table: Table, column: str, files: Sequence[MediaFile | None], saved: Settings | None
    ) -> tuple[dict[MediaFile, MediaFile], Settings]:
        version = IMAGE_VERSION if saved is None else saved.get("image_version", 1)
        value_range = (saved or {}).get("range")
        check_file = partial(check_image, trained_range=value_range, reads_deep_color=version > 1)
        info_by_file = self._check_files(table, column, files, check_file)
        if saved is None:
            value_range = find_common_range([info.pixel_range for info in info_by_file.values() if info.pixel_range])
        settings: Settings = {"range": value_range}
        if version > 1:  # the settings are part of the key of cached embeddings
            settings["image_version"] = version
        return {file: ImageFile.from_file(file, info, value_range) for file, info in info_by_file.items()}, settings
