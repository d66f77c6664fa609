"""Reads the CMU Multimodal SDK's computational sequences: HDF5 files with `<root>/data/<id>/features`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from taskgraph.diagnostics import make_error
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.tables.column_names import normalize_column_name, normalize_whitespace
from taskgraph.tables.columns import TEXT_TYPE, Column, RowLocations
from taskgraph.tables.file_access import translate_read_errors
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.size_limits import check_column_count, check_memory

KEY_COLUMN = "id"
TIME_COLUMNS = ("frame_start", "frame_end")
PAUSE_TOKEN = "sp"  # what the SDK's aligner writes between words
_LAYOUT_HINT = "a .csd file holds <root>/data/<id>/features; save other HDF5 tables as Parquet"


def read_csd(path: Path, context: ReadContext) -> Iterator[RawTable]:
    """Yield a table for each recording in `path`: a row for each frame of numbers, or one row with all its words."""
    with translate_read_errors(path, context.span), h5py.File(path, "r") as file:
        roots = [root for root in file.values() if isinstance(root, h5py.Group) and "data" in root]
        if len(roots) != 1 or not isinstance(roots[0]["data"], h5py.Group) or not len(roots[0]["data"]):
            raise make_error(f"{path.name} holds no computational sequence", context.span, _LAYOUT_HINT)
        dimension_names = _read_dimension_names(roots[0])
        expected_width = 0
        for key, recording in roots[0]["data"].items():
            recording_name = f'"{key}" in {path.name}'
            frames = _read_frames(recording, recording_name, context)
            if frames is None:
                continue
            width = frames.shape[1]
            expected_width = expected_width or width
            if width != expected_width:
                message = f"{recording_name} has {width} dimensions, and earlier recordings have {expected_width}"
                raise make_error(message, context.span, "extract the same features from every recording")
            check_column_count(width, path.name, context.span)
            if frames.dtype.kind in "SO":
                locations = RowLocations.from_file("frame", recording_name, [1])
                columns = [_build_word_column(frames, locations)]
            else:
                locations = RowLocations.from_file("frame", recording_name, np.arange(len(frames)) + 1)
                columns = _build_dimension_columns(frames, dimension_names, locations)
                if isinstance(context.options, DataOptions) and not context.options.pool:
                    columns += _read_time_columns(recording, columns, locations)
            yield RawTable(path.name, columns, locations, KEY_COLUMN).with_key(KEY_COLUMN, key)


def _read_frames(recording: object, recording_name: str, context: ReadContext) -> np.ndarray | None:
    """Return the (frame, dimension) features of `recording`. If it has no frames, warn and return None."""
    features = recording.get("features") if isinstance(recording, h5py.Group) else None
    if not isinstance(features, h5py.Dataset) or not features.ndim or features.dtype.kind not in "biufSO":
        raise make_error(f"{recording_name} has no features", context.span, _LAYOUT_HINT)
    if not features.size:
        context.warn(f"{recording_name} has no frames", "it is read as if it were absent")
        return None
    check_memory(8 * features.size, recording_name, context.span, "cut the recording into shorter ones")
    return features[()].reshape(len(features), -1)


def _build_word_column(frames: np.ndarray, locations: RowLocations) -> Column:
    words = map(_decode_text, frames.ravel())
    transcript = " ".join(word for word in words if word != PAUSE_TOKEN)
    return Column("words", pa.array([transcript], TEXT_TYPE), locations)


def _read_time_columns(recording: h5py.Group, existing_columns: list[Column], locations: RowLocations) -> list[Column]:
    """Return the start and end time of each frame, if `recording` has them and `existing_columns` lack the names."""
    intervals = recording.get("intervals")
    if (
        not isinstance(intervals, h5py.Dataset)
        or intervals.shape != (len(locations), 2)
        or intervals.dtype.kind not in "iuf"
    ):
        return []
    times = np.ascontiguousarray(intervals[()].T, np.float64)
    used_names = {normalize_column_name(column.name) for column in existing_columns}
    return [
        Column(name, pa.array(values), locations, is_metadata=True)
        for name, values in zip(TIME_COLUMNS, times, strict=True)
        if name not in used_names
    ]


def _build_dimension_columns(frames: np.ndarray, names: list[str], locations: RowLocations) -> list[Column]:
    """Return a column for each dimension of `frames`. Its index is an alias, and its name unless `names` are valid."""
    width = frames.shape[1]
    digit_count = max(2, len(str(width - 1)))
    padded_indices = [f"{index:0{digit_count}}" for index in range(width)]
    distinct_names = set(map(normalize_column_name, names)) - {"", KEY_COLUMN}
    has_valid_names = len(names) == len(distinct_names) == width
    values = np.ascontiguousarray(frames.T, np.float32 if frames.dtype == np.float32 else np.float64)
    return [
        Column(name, pa.array(values[index]), locations, aliases=(str(index), padded_indices[index]))
        for index, name in enumerate(names if has_valid_names else padded_indices)
    ]


def _read_dimension_names(root: h5py.Group) -> list[str]:
    """Return the dimension names under `root`. The SDK writes one JSON string, and its older versions a list."""
    dataset = root.get("metadata/dimension names")
    names = [_decode_text(name) for name in np.ravel(dataset[()])] if isinstance(dataset, h5py.Dataset) else []
    if len(names) == 1:
        with suppress(ValueError):
            names = np.ravel(json.loads(names[0])).tolist()
    return [normalize_whitespace(str(name)) for name in names]


def _decode_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
