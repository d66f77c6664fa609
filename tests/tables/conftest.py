import json

import h5py
import numpy as np
import pytest

from taskgraph.diagnostics import Source
from taskgraph.graph.spec import build_spec
from taskgraph.tables.loader import load_table


@pytest.fixture
def load(tmp_path):
    """Return a function that writes `files`, and loads the table of a spec with `statements`."""

    def write_and_load(statements, files=None, text_columns=("id", "label"), frame=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        spec = build_spec(Source("spec.tg", statements + '\ninput x = "x"\ntask label <- x'), tmp_path)
        return load_table(spec.base.data, text_columns, frame)

    return write_and_load


@pytest.fixture
def write_csd(tmp_path):
    """Return a function that writes `recordings` in the layout of the CMU Multimodal SDK."""

    def write_file(name, recordings, dimensions=None):
        with h5py.File(tmp_path / name, "w") as file:
            for key, frames in recordings.items():
                file[f"root/data/{key}/features"] = np.array(frames)
                file[f"root/data/{key}/intervals"] = np.zeros((len(frames), 2))
            if dimensions:
                file["root/metadata/dimension names"] = [json.dumps(dimensions)]

    return write_file
