"""Write an exported model and its JSON description, and build its inputs from a table."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from taskgraph.acceleration.torch_internals import allow_dynamic_lstm_length
from taskgraph.diagnostics import make_error
from taskgraph.export.decision_module import DecisionModule
from taskgraph.export.encoder_ports import EncoderPort, concatenate_padded, pad_encoder_inputs
from taskgraph.export.exported_module import ExportedModule
from taskgraph.export.ports import CATEGORIES, NUMBERS, Port, describe_output, find_ports
from taskgraph.export.unit_ports import UnitInputs, UnitPort
from taskgraph.features.replay import encode_categories, list_required_columns
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.plan import DataSpec
from taskgraph.inference.ensemble import Ensemble
from taskgraph.inference.table_prediction import iter_input_tables
from taskgraph.storage.overwriting import OutputFiles
from taskgraph.tables.loader import load_table
from taskgraph.tables.table import Table

ONNX_SUFFIX = ".onnx"
TORCH_SUFFIX = ".pt2"
MAX_ONNX_BYTES = 2**31 - 2**24  # the limit of a protocol buffer, less room for the graph
EXAMPLE_ROW_COUNT = 3  # torch.export would specialize on a size of 0 or 1


def export_model(ensemble: Ensemble, path: Path) -> list[Path]:
    """Export `ensemble` to `path`, in the format of its suffix. Return the paths of the model and its description."""
    suffix = path.suffix.lower()
    if suffix not in (ONNX_SUFFIX, TORCH_SUFFIX):
        raise make_error(f"cannot tell a format from the name {path.name}", hint="end it with .onnx, or .pt2 for torch")
    is_onnx = suffix == ONNX_SUFFIX
    if is_onnx and not (find_spec("onnx") and find_spec("onnxscript")):
        raise make_error("ONNX export needs onnx and onnxscript", hint='pip install "taskgraph-dsl[onnx]"')
    paths = [path, path.with_name(f"{path.name}.json")]
    output_files = OutputFiles(paths, "export")
    output_files.check_replaceable()

    module = ExportedModule(ensemble, ensemble.read_blocks(build_blank_row(ensemble))).eval().requires_grad_(False)
    reserved_names = {port.name for port in module.ports} if is_onnx else set()  # ONNX has one namespace
    outputs = [
        describe_output(f"{task}_" if task in reserved_names else task, task, output)
        for task, output in ensemble.architecture.outputs.items()
    ]
    for decision_module in module.decision_modules:
        outputs += cast(DecisionModule, decision_module).describe()
    with _silence_exporters(), allow_dynamic_lstm_length() if module.units.contexts else nullcontext():
        program = _trace_module(module)
        description = {
            "variant": ensemble.plan.name,
            "models": len(ensemble.members),
            "inputs": [port.describe(strings=is_onnx) for port in module.ports],
            "outputs": outputs,
        }
        with output_files.replace() as (model_path, description_path), model_path.open("wb") as file:
            if is_onnx:
                file.write(_convert_to_onnx(program, module.ports, [output["name"] for output in outputs]))
            else:
                torch.export.save(program, file)
            description_path.write_bytes(json.dumps(description, indent=1, ensure_ascii=False).encode())
    return paths


def build_input_arrays(ensemble: Ensemble, source: Path | pd.DataFrame, strings: bool) -> dict[str, np.ndarray]:
    """Return the inputs of an export of `ensemble` for the rows of `source`, with categories as `strings` or codes."""
    ports, _ = find_ports(ensemble.layouts)
    parts = [_build_part(ensemble, table, ports, strings) for table in iter_input_tables(ensemble, source, (), {})]
    return {name: concatenate_padded([part[name] for part in parts]) for name in parts[0]}


def _build_part(
    ensemble: Ensemble, table: Table, ports: Sequence[Port | EncoderPort], strings: bool
) -> dict[str, np.ndarray]:
    """Return the array of each of `ports`, and of the unit ports, for one part of a table."""
    layouts = {key: layouts for key, layouts in ensemble.layouts.items() if not layouts[0].is_encoded}
    blocks = replace(ensemble, layouts=layouts).read_blocks(table)
    block_by_layout = {layout: blocks[key][index] for key in layouts for index, layout in enumerate(layouts[key])}
    lookups = {}
    for layout in block_by_layout:
        if not (layout.source or layout.is_numeric):
            lookups.update(layout.category_lookups)
    reader = ensemble.read_units(table)
    arrays = {}
    for port in ports:
        if isinstance(port, EncoderPort):
            if not port.holds_lengths:  # the port of the lengths comes next
                pieces, lengths = pad_encoder_inputs(ensemble, table, port.layout, reader.units if reader else None)
            arrays[port.name] = (lengths if port.holds_lengths else pieces).numpy()
        elif port.layout:
            values: Any = block_by_layout[port.layout].values
            arrays[port.name] = values.toarray() if sparse.issparse(values) else values
        elif port.name == NUMBERS:
            arrays[port.name] = table.read_numbers(port.columns, None, np.dtype(port.dtype).type)
        else:
            columns = []
            for name in port.columns:
                codes = encode_categories(table.get_column(name), lookups[name]).astype(np.int64) + 1
                texts = ["", *port.categories[name], "\N{REPLACEMENT CHARACTER}"]  # the code -1 is for an unknown one
                columns.append(np.array(texts).astype(object)[codes] if strings else codes)
            arrays[port.name] = np.column_stack(columns)
    if reader:
        arrays |= UnitInputs(ensemble).build_arrays(reader.units)
    return arrays


def build_blank_row(ensemble: Ensemble) -> Table:
    """Return a table of one row in which every column that `ensemble` reads is blank."""
    frame = pd.DataFrame({column: [np.nan] for column in list_required_columns(ensemble.layouts)})
    return load_table(DataSpec(Path(), ensemble.plan.data.span, DataOptions(), (), Path()), (), frame)


def _trace_module(module: ExportedModule) -> torch.export.ExportedProgram:
    """Trace `module`, with a dynamic size for every named axis of its ports."""
    dynamic_shapes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(port.axes) if isinstance(size, str)}
        for port in module.ports
    )
    examples = tuple(port.make_example(EXAMPLE_ROW_COUNT) for port in module.ports)
    program = torch.export.export(module, examples, dynamic_shapes=(dynamic_shapes,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it contains this machine's paths
    return program


def _convert_to_onnx(
    program: torch.export.ExportedProgram, ports: Sequence[Port | EncoderPort | UnitPort], output_names: Sequence[str]
) -> bytes:
    """Return `program` as a serialized ONNX model with the inputs `ports` and the outputs `output_names`."""
    constants = (program.state_dict | program.constants).values()
    byte_count = sum(value.nbytes for value in constants if isinstance(value, torch.Tensor))
    if byte_count > MAX_ONNX_BYTES:
        message = f"the models take {byte_count / 2**30:.1f} GiB, over the limit of 2 GiB for an ONNX file"
        raise make_error(message, hint="export fewer with --fold or --seed, or write a .pt2 file")
    onnx_program = torch.onnx.export(program, verbose=False)
    assert onnx_program
    graph = onnx_program.model.graph
    for node in graph:
        node.metadata_props.clear()  # they are long
        for value in node.outputs:
            value.name = f"/{value.name}"  # so that no generated name collides with a task's
    names = [*(port.name for port in ports), *output_names]
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name
    model = onnx_program.model_proto
    for value in model.graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    for value, port in zip(model.graph.input, ports, strict=True):
        for dimension, axis in zip(value.type.tensor_type.shape.dim, port.axes, strict=True):
            if isinstance(axis, str):
                dimension.dim_param = axis
        if isinstance(port, Port) and port.name == CATEGORIES:
            _prepend_label_encoders(model, port)
    return model.SerializeToString()


def _prepend_label_encoders(model: Any, port: Port) -> None:
    """Make the ONNX `model` take strings at the categorical `port`. Torch has no strings, so it was traced on codes."""
    from onnx import TensorProto, helper

    text_names = [f"/cells/{index}" for index in range(len(port.columns))]
    code_names = [f"/codes/{index}" for index in range(len(port.columns))]
    nodes = [helper.make_node("Split", [port.name], text_names, axis=1, num_outputs=len(text_names))]
    for source, target, column in zip(text_names, code_names, port.columns, strict=True):
        keys = ["", *port.categories[column]]
        attributes = {"keys_strings": keys, "values_int64s": list(range(len(keys))), "default_int64": -1}
        nodes.append(helper.make_node("LabelEncoder", [source], [target], domain="ai.onnx.ml", **attributes))
    nodes.append(helper.make_node("Concat", code_names, ["/codes"], axis=1))
    for node in model.graph.node:
        node.input[:] = ["/codes" if name == port.name else name for name in node.input]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    (graph_input,) = (value for value in model.graph.input if value.name == port.name)
    graph_input.type.tensor_type.elem_type = TensorProto.STRING
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


@contextmanager
def _silence_exporters() -> Iterator[None]:
    """Suppress the exporters' warnings, which concern their internals and libraries that are not used."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
