"""Simulated tables and specs in shapes that the engine was not tuned for. `speed.py shapes busy` runs them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from harness import make_temporary_path

# One split, one member and a fixed number of epochs, so that the work grows with the shape alone.
SPEC_HEADER = 'data "{}" {{ split = holdout(0.2) }}\ntrain {{ members = 1, epochs = 10, patience = inf }}\n'


def _write_spec(frame: pd.DataFrame, statements: str) -> Path:
    """Write `frame`, and a spec with `statements` that reads it. Return the path of the spec."""
    table_path = make_temporary_path("simulated.parquet")
    frame.to_parquet(table_path)
    spec = make_temporary_path("simulated.tg")
    spec.write_text(SPEC_HEADER.format(table_path.as_posix()) + statements)
    return spec


def _simulate_numbers(row_count: int, column_count: int, task_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, column_count), np.float32)
    y = x[:, :10] @ rng.standard_normal((10, task_count)) + rng.standard_normal((row_count, task_count)) > 0
    return pd.DataFrame(x).add_prefix("x_").join(pd.DataFrame(y.astype(np.int8)).add_prefix("t"))


def _write_star_spec(row_count: int, column_count: int, task_count: int) -> Path:
    """Write a spec in which one task reads all the others."""
    middle = ", ".join(f"t{task}" for task in range(1, task_count))
    statements = f'input x = "x_*"\nlayer shared <- x\ntask {middle} <- shared\ntask t0 <- shared, {middle}\n'
    return _write_spec(_simulate_numbers(row_count, column_count, task_count), statements)


def _write_chain_spec(depth: int) -> Path:
    """Write a spec in which each of `depth` tasks reads the previous one."""
    statements = 'input x = "x_*"\nlayer shared <- x\ntask t0 <- shared\n'
    statements += "".join(f"task t{task} <- shared, t{task - 1}\n" for task in range(1, depth))
    return _write_spec(_simulate_numbers(20_000, 50, depth), statements)


def _write_tfidf_spec(term_count: int) -> Path:
    words = np.random.default_rng(0).integers(term_count, size=(20_000, 60))
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    frame = pd.DataFrame({"text": texts, "y": (words % 2).mean(1) > 0.5})
    return _write_spec(frame, 'input words = tfidf("text")\ntask y <- words\n')


# For each dimension that grows: the function that writes a spec of a given size, and the full size.
SHAPES: dict[str, tuple[Callable[[int], Path], int]] = {
    "columns, with 1,000 rows": (lambda size: _write_star_spec(1000, size, 3), 6373),
    "rows, with 20 columns": (lambda size: _write_star_spec(size, 20, 3), 1_000_000),
    "tasks on one layer": (lambda size: _write_star_spec(20_000, 50, size), 100),
    "tasks in a chain": (_write_chain_spec, 20),
    "TF-IDF terms": (_write_tfidf_spec, 50_000),
}
# The workloads that are timed while another program keeps a core busy.
CONTENTION_WORKLOADS: dict[str, Callable[[], Path]] = {
    "One wide net": lambda: _write_spec(
        _simulate_numbers(50_000, 800, 1), 'input x = "x_*"\ntask t0 <- x { net = mlp(256, 128) }\n'
    ),
    "One blend of nets and trees": lambda: _write_spec(
        _simulate_numbers(60_000, 50, 1), 'input x = "x_*"\ntask t0 <- x\n'
    ),
}
