"""Serialize dataclasses, containers and arrays as safetensors with a checksum. Nothing is pickled: runs are shared."""

import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save, save_file

from taskgraph.runtime.memmap import get_memmap_directory, spill_array
from taskgraph.schema import SCHEMAS, from_saved_fields, get_saved_fields
from taskgraph.storage.atomic_write import open_atomic
from taskgraph.storage.run_record import make_corruption_error
from taskgraph.tables.categories import factorize_texts

CHECKSUM_KEY = "checksum"
TREE_KEY = "tree"
MANY_TEXTS = 1 << 16  # longer text arrays are saved as numeric arrays, since JSON is built in memory


def dumps(value: Any) -> bytes:
    """Serialize `value`, whose dataclasses must be declared with `saved_as`."""
    return save(_to_arrays(value))


def dump_large(value: Any, path: Path) -> None:
    """Serialize `value` to `path` atomically, without copying its arrays in memory."""
    with open_atomic(path) as file:
        temporary_path = Path(file.name)
        mode = os.fstat(file.fileno()).st_mode
        file.close()
        try:
            save_file(_to_arrays(value), temporary_path)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        temporary_path.chmod(mode)  # safetensors makes a file that only its owner can read


def _to_arrays(value: Any) -> dict[str, np.ndarray]:
    """Flatten `value` to arrays named by path, as in `weights|shared|layer0_bias`, plus a JSON tree and a checksum."""
    arrays: dict[str, np.ndarray] = {}

    def encode(value: Any, path: str) -> Any:
        """Return the JSON node of `value`: a scalar, or `{tag: content}`. Add its numeric arrays to `arrays`.

        An array of strings is tagged "texts" (a JSON list). A long one is "letters" (a matrix of code points) or
        "coded" (the distinct strings, and an index for each element).
        """
        if isinstance(value, np.ndarray):
            if value.dtype.kind == "U" and value.ndim == 1 and len(value) > MANY_TEXTS:
                return {"letters": encode(np.ascontiguousarray(value).view(np.uint32).reshape(len(value), -1), "")}
            if value.dtype.kind == "O" and value.ndim == 1 and len(value) > MANY_TEXTS:
                codes, texts = factorize_texts(value)
                return {"coded": [texts, encode(codes.astype(np.min_scalar_type(len(texts))), "")]}
            if value.dtype.kind in "OU":
                return {"texts": value.tolist()}
            # A name of several parts cannot collide with a number, `TREE_KEY` or `CHECKSUM_KEY`.
            has_unique_path = path.count("|") > 1 and path[1:] not in arrays
            name = path[1:] if has_unique_path else str(len(arrays))
            arrays[name] = np.asarray(value, order="C")
            return {"array": name}
        if is_dataclass(value):
            parts = {key: encode(item, f"{path}|{key}") for key, item in get_saved_fields(value).items()}
            return {SCHEMAS[type(value)].tag: parts}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key, ""), encode(item, f"{path}|{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(item, "") for item in value]}
        return value.item() if isinstance(value, np.generic) else value

    tree = json.dumps(encode(value, "")).encode()
    arrays[TREE_KEY] = np.frombuffer(tree, np.uint8)
    return arrays | {CHECKSUM_KEY: np.array([_compute_checksum(arrays)], np.uint32)}


def loads(content: bytes, *classes: type, **legacy_constructors: Callable[..., Any]) -> Any:
    """Deserialize `content`, or raise `ValueError` if it is damaged. Content without a tree gives a dict of arrays.

    Only the dataclasses in `classes` can be built, and the older tags in `legacy_constructors`.
    """
    try:
        arrays = load(content)
    except (SafetensorError, KeyError) as error:
        raise ValueError(error) from None
    return _from_arrays(arrays, classes, legacy_constructors)


def _from_arrays(
    arrays: dict[str, np.ndarray], classes: Sequence[type], legacy_constructors: dict[str, Callable[..., Any]]
) -> Any:
    """Verify the checksum of `arrays`, and invert `_to_arrays`."""
    if arrays.pop(CHECKSUM_KEY, np.empty(0)).tolist() != [_compute_checksum(arrays)]:
        raise ValueError("its checksum does not match")
    constructors: dict[str, Callable[..., Any]] = {SCHEMAS[cls].tag: partial(from_saved_fields, cls) for cls in classes}
    constructors |= legacy_constructors

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind:
            case "texts":
                return np.array(content, object)
            case "letters":
                code_points = decode(content)
                return code_points.view(f"U{code_points.shape[1]}")[:, 0]
            case "coded":
                return np.array(content[0], object)[decode(content[1])]
            case "array":
                return arrays[content]
            case "dict":
                return {decode(key): decode(item) for key, item in content}
            case "list":
                return list(map(decode, content))
            case "tuple":
                return tuple(map(decode, content))
        return constructors[kind](**{name: decode(item) for name, item in content.items()})

    return decode(json.loads(arrays[TREE_KEY].tobytes())) if TREE_KEY in arrays else arrays


def read_file(path: Path, *classes: type, **legacy_constructors: Callable[..., Any]) -> Any:
    """Deserialize the file `path` as `loads` does, and raise `SpecError` if it is missing or damaged."""
    try:
        if not get_memmap_directory():
            return loads(path.read_bytes(), *classes, **legacy_constructors)
        with safe_open(path, "numpy") as file:  # each array is in memory only until it is spilled
            return _from_arrays(
                {name: spill_array(file.get_tensor(name)) for name in file.offset_keys()}, classes, legacy_constructors
            )
    except FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError:
        raise make_corruption_error(path) from None


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    total = 0
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).data, total)
    return total
