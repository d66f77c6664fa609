"""Hash registered code, to detect that it has changed since a run was trained.

The hash covers a function's source, defaults, closure and globals, and recursively those of the user's functions and
classes among them. A library's code counts by name only.
"""

import ast
import inspect
import os
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import PurePath
from types import FunctionType, MappingProxyType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from taskgraph.graph.registry import list_plugin_packages
from taskgraph.storage.function_source import (
    SourceUnavailableError,
    format_body,
    list_global_names,
    list_mutated_names,
    parse_function,
)

SOURCE_PREFIX = "source:"  # earlier releases hashed bytecode, under a prefix that named the Python version
NO_SOURCE = "no source"
_LIBRARY_PATHS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_SCALAR_TYPES = (NoneType, int, float, complex, str, bytes, range, slice, Enum, np.generic, torch.dtype)


def compute_fingerprint(function: Callable[..., object]) -> str:
    """Return a hash of what `function` computes, or `NO_SOURCE` if part of its source cannot be read."""
    mutated_names: set[str] = set()
    try:
        _Describer(mutated_names).describe(function)  # collects the names that the second pass omits
        description = _Describer(mutated_names).describe(function)
    except SourceUnavailableError:
        return NO_SOURCE
    return SOURCE_PREFIX + xxh3_64_hexdigest(repr(description).encode())


def find_comparison_obstacle(saved: str, current: str) -> str | None:
    """Return why the fingerprints `saved` and `current` cannot be compared, or None if they can."""
    if NO_SOURCE in (saved, current):
        return "its source code " + ("was unavailable in training" if saved == NO_SOURCE else "is unavailable")
    return None if saved.startswith(SOURCE_PREFIX) else "the run was saved by an earlier taskgraph"


class _Describer:
    """Converts objects to nested plain values, omitting state that the code itself mutates, such as a cache."""

    def __init__(self, mutated_names: set[str], enclosing_sets: tuple[object, ...] = ()) -> None:
        self.mutated_names = mutated_names
        self.enclosing_sets = enclosing_sets
        # The objects are kept alive, so that no id is reused.
        self.visited = {id(value): (index, value) for index, value in enumerate(enclosing_sets)}

    def describe(self, value: Any) -> object:
        """Return plain values whose `repr` identifies `value` in any process. An object seen before gives its index."""
        if isinstance(value, PurePath) or (isinstance(value, str) and os.path.isabs(value)):
            if os.path.exists(value):  # a project may move
                return os.path.basename(value) if os.path.isfile(value) else "directory"
            return str(value)
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if isinstance(value, tuple):
            return list(map(self.describe, value))
        if id(value) in self.visited:
            return self.visited[id(value)][0]
        self.visited[id(value)] = len(self.visited), value
        match value:
            case list():
                return self.describe(tuple(value))
            case set() | frozenset():  # iteration order varies between processes, so it must not number the objects
                enclosing_sets = (*self.enclosing_sets, value)
                return sorted(repr(_Describer(self.mutated_names, enclosing_sets).describe(item)) for item in value)
            case dict() | MappingProxyType():
                return self.describe(tuple(value.items()))
            case partial():
                return self.describe((value.func, value.args, tuple(sorted(value.keywords.items()))))
            case MethodType():
                return self.describe((value.__func__, value.__self__))
            case property() | cached_property():
                return self.describe(value.fget if isinstance(value, property) else value.func)
            case re.Pattern():
                return value.pattern, value.flags
            case ModuleType():
                return value.__name__
            case torch.Tensor():
                return self.describe(value.detach().cpu().to_dense().double().numpy())
            case np.ndarray():
                data = self.describe(value.tolist()) if value.dtype.hasobject else xxh3_64_hexdigest(value.tobytes())
                return value.shape, data
            case FunctionType() if _is_user_module(value.__globals__.get("__name__")):
                return self._describe_function(value)
            case type() if _is_user_module(value.__module__):
                members = {name: item for name, item in vars(value).items() if callable(item) or name[:2] != "__"}
                members.pop("__annotate_func__", None)
                return self.describe(value.__bases__), self._describe_namespace(members)
        if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
            return getattr(value, "__name__", ""), self.describe(getattr(value, "__wrapped__", None))
        return self.describe(type(value)), self._describe_namespace(_get_instance_state(value))

    def _describe_function(self, function: FunctionType) -> object:
        """Describe the parameters, body, defaults and references of `function`. Record the names that it mutates."""
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        try:
            definition = parse_function(function)
        except SourceUnavailableError:
            is_generated = code.co_qualname != function.__qualname__ or code.co_qualname.startswith("__create_fn__")
            if not (is_generated and function.__name__.startswith("__")):
                raise
            return parameters, self._describe_namespace(defaults)  # a method generated by `dataclass` or `NamedTuple`
        if code.co_name != "__init__":
            self.mutated_names |= list_mutated_names(definition)
        namespace = _collect_references(function, definition) | defaults
        return parameters, format_body(definition, code), self._describe_namespace(namespace)

    def _describe_namespace(self, values: Mapping[str, Any]) -> object:
        names = [name for name in sorted(values) if name.rpartition(".")[2] not in self.mutated_names]
        return [(name, self.describe(values[name])) for name in names]


def _get_instance_state(instance: Any) -> dict[str, Any]:
    """Return the attributes of `instance` that determine what it computes."""
    state = {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if not isinstance(inspect.getattr_static(type(instance), name, None), cached_property)
    }
    if _is_user_module(type(instance).__module__):
        state |= {name: getattr(instance, name, None) for name in getattr(instance, "__slots__", ())}
    else:  # a library's object counts by its public settings: its internals change with use and with each release
        setting_types = (*_SCALAR_TYPES, np.ndarray, torch.Tensor, tuple, FunctionType)
        state = {name: value for name, value in state.items() if name[0] != "_" and isinstance(value, setting_types)}
        if hasattr(instance, "to_numpy"):  # a lookup table
            state |= {"values": instance.to_numpy(), "axes": tuple(map(np.asarray, getattr(instance, "axes", ())))}
    if isinstance(instance, torch.nn.Module):
        state = {name: value for name, value in state.items() if name[0] != "_" and name != "training"}
        state |= dict([*instance.named_children(), *instance.named_parameters(recurse=False)])
        state |= dict(instance.named_buffers(recurse=False))
    return state


def _collect_references(function: FunctionType, definition: ast.AST) -> dict[str, Any]:
    """Return the globals, closure variables and members of the user's modules that `function` refers to, by name."""
    global_names = list_global_names(function.__code__) & function.__globals__.keys()
    references = {name: function.__globals__[name] for name in global_names if not name.startswith("__")}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            references[name] = cell.cell_contents
    attributes: set[str] = set()
    module_names: set[str] = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute):
            attributes.add(node.attr)
        elif isinstance(node, ast.Import):
            module_names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module_names.add("." * node.level + (node.module or ""))
            attributes.update(alias.name for alias in node.names)
    for name in filter(_is_user_module, module_names):
        with suppress(ImportError, TypeError):
            references[name] = import_module(name, function.__globals__.get("__package__"))
    for name, value in list(references.items()):
        references |= _collect_module_members(name, value, attributes)
    return references


def _collect_module_members(name: str, module: object, attributes: set[str]) -> dict[str, Any]:
    """Return the `attributes` of `module` and of its submodules by dotted name, if it is one of the user's modules."""
    members: dict[str, Any] = {}
    if isinstance(module, ModuleType) and _is_user_module(module.__name__):
        for attribute in attributes & vars(module).keys() - {"__file__"}:
            value = vars(module)[attribute]
            members[f"{name}.{attribute}"] = value
            members |= _collect_module_members(f"{name}.{attribute}", value, attributes - {attribute})
    return members


def _is_user_module(name: str | None) -> bool:
    """Return whether module `name` is a script, a notebook, a plugin, or a file outside the installed libraries."""
    package = (name or "").partition(".")[0]  # empty for a relative import
    if package in ("", "__main__") or package in list_plugin_packages():
        return True
    if package in sys.stdlib_module_names or package == "taskgraph":
        return False
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    paths = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return not any(str(path).startswith(_LIBRARY_PATHS) for path in paths)
