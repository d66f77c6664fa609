"""Only `acceleration/torch_internals.py` uses private parts of torch."""

import ast
from pathlib import Path

import torch

import taskgraph
from taskgraph.acceleration import torch_internals

PACKAGE_DIRECTORY = Path(taskgraph.__file__).parent
INTERNALS_PATH = Path(torch_internals.__file__)


def find_private_torch_names(path):
    """Return the private names in `path` that are imported from torch, reached through it, or in its classes."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    torch_aliases = set()
    names = []
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if parts[0] == "torch":
                torch_aliases.add(alias.asname or alias.name.split(".")[0])
                names += parts

    torch_types = torch.Tensor, torch.UntypedStorage, torch.nn.Module, torch.ops.aten.add.Tensor
    torch_members = {name for torch_type in torch_types for name in dir(torch_type)} | set(vars(torch.nn.Module()))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined_names = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    defined_names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in attributes:
        if ast.unparse(node).split(".")[0] in torch_aliases or node.attr in torch_members - defined_names:
            names.append(node.attr)
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def test_detects_private_names():
    expected = {"_ops", "_fused_adamw_", "_is_avx512_bf16_supported", "_swap_data_ptr_", "_schema"}
    assert find_private_torch_names(INTERNALS_PATH) >= expected


def test_no_private_names_elsewhere():
    names_by_path = {path: find_private_torch_names(path) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    del names_by_path[INTERNALS_PATH]
    assert not {path.name: names for path, names in names_by_path.items() if names}
