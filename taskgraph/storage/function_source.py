"""Find the syntax tree of a Python function, and normalize it for `fingerprint`."""

import ast
import dis
import inspect
import os
from collections.abc import Iterator
from types import CodeType, FunctionType

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

MUTATING_METHODS = {"append", "extend", "add", "update", "setdefault", "insert", "pop", "clear"}


class SourceUnavailableError(Exception):
    """A function was created by `exec`, or its file has been edited or deleted since it was imported."""


def parse_function(function: FunctionType) -> FunctionNode:
    """Return the definition of `function`, or raise `SourceUnavailableError`."""
    code = function.__code__
    try:
        source = "".join(inspect.findsource(function)[0])
        tree = ast.parse(source)
        if os.path.isfile(code.co_filename) and code not in _walk_code(compile(tree, "", "exec", dont_inherit=True)):
            raise SourceUnavailableError  # the file no longer contains the code that is running
    except (OSError, SyntaxError) as error:
        raise SourceUnavailableError from error
    # `ast.walk` is breadth first, so the last match is the innermost of nested lambdas.
    for node in reversed(list(ast.walk(tree))):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and _is_definition(node, code):
            return node
    raise SourceUnavailableError


def format_body(definition: FunctionNode, code: CodeType) -> str:
    """Return the body of `definition` without docstrings, and with the local variables of `code` numbered."""
    parameters = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
    local_names = [name for name in (*code.co_varnames, *code.co_cellvars) if name not in parameters]
    for node in ast.walk(definition):
        if isinstance(node, ast.Name) and node.id in local_names:
            node.id = f"${local_names.index(node.id)}"
        elif isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    statements = definition.body if isinstance(definition.body, list) else [definition.body]
    return "\n".join(map(ast.unparse, statements))


def list_global_names(code: CodeType) -> set[str]:
    """Return the names that the compiler resolved as globals in `code` and the functions nested in it."""
    instructions = (instruction for nested in _walk_code(code) for instruction in dis.get_instructions(nested))
    return {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}


def list_mutated_names(definition: FunctionNode) -> set[str]:
    """Return the non-local variables and the attributes that `definition` assigns or mutates."""
    declared: set[str] = set()  # by `global` or `nonlocal`
    assigned: set[str] = set()
    mutated: set[str] = set()  # by assigning an item, or by one of `MUTATING_METHODS`
    attributes: set[str] = set()  # assigned or mutated
    for node in ast.walk(definition):
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                declared.update(names)
            case ast.Name(name, ast.Store()):
                assigned.add(name)
            case ast.Attribute(_, name, ast.Store()):
                attributes.add(name)
            case ast.Subscript(target, ctx=ast.Store()) | ast.Call(ast.Attribute(target)):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") not in MUTATING_METHODS:
                    continue
                while isinstance(target, ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Name):
                    mutated.add(target.id)
                elif isinstance(target, ast.Attribute):
                    attributes.add(target.attr)
    return attributes | (mutated - assigned) | (assigned & declared)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _is_definition(node: FunctionNode, code: CodeType) -> bool:
    """Return whether `node` was compiled to `code`. Lambdas on one line are distinguished by their columns."""
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name and [*node.decorator_list, node][0].lineno == code.co_firstlineno
    start = (node.body.lineno, node.body.col_offset)
    end = (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    positions = [(line, column or 0) for line, _, column, end_column in code.co_positions() if line and end_column]
    is_inside = all(start <= position <= end for position in positions)
    return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and is_inside
