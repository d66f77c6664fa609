"""Times whole commands on a GPU and on the same host's CPU. It has not yet been run on a GPU.

pom       50 small gated models, against plain PyTorch on each device
cxd       one wide model, against plain PyTorch on each device
finetune  a text encoder, against plain fine-tuning on the GPU (ENCODER names another model or a directory)
models    each kind of model on each device
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import (
    DATA,
    SUITE,
    make_temporary_path,
    read_cxd_loss,
    run_benchmarks,
    score_run,
    simulate_cxd_table,
    start_table,
    time_command,
    time_run,
)

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
POM_MODEL_COUNT = 50
COMPARISON_HEADERS = "Work", "Program", "Device", "Seconds", "Test loss"
# The plain scripts name no device. Unlike `set_default_device`, a default tensor type adds no time to each call.
GPU_PRELUDE = f"""
import functools, runpy, sys, torch
sys.path.insert(0, {str(SUITE)!r})
torch.set_default_tensor_type(torch.cuda.FloatTensor)
torch.Tensor.numpy = functools.partialmethod(torch.Tensor.numpy, force=True)
"""


def time_plain_script(name: str, device: str, *arguments: object) -> tuple[float, float]:
    """Return the wall-clock seconds and the test loss of the suite's script `name` on `device`."""
    script = SUITE / name
    program = f"{GPU_PRELUDE}runpy.run_path({str(script)!r}, run_name='__main__')"
    command = ["-c", program] if device == "cuda" else [script]
    result = time_command(sys.executable, *command, *arguments)
    return result.seconds, json.loads(result.output)["loss"]


def compare_runs(work: str, spec: Path, get_loss: Callable[[Path], float], *arguments: object) -> Callable[..., None]:
    """Print a row for `spec` on each device, and return the function that prints further rows."""
    print_row = start_table(*COMPARISON_HEADERS)
    for device in "cpu", "cuda":
        result, run_directory = time_run(spec, "--device", device, *arguments)
        print_row(work, "taskgraph", device, f"{result.seconds:.1f}", f"{get_loss(run_directory):.4f}")
    return print_row


def benchmark_pom(cases: Sequence[str]) -> None:
    """Time speed_pom. On the GPU the plain script trains one model, and its time is multiplied by the model count."""
    spec = SUITE / "specs" / "speed_pom.tg"
    print_row = compare_runs("speed_pom", spec, lambda run_directory: score_run("pom", run_directory)["loss"])
    seconds, loss = time_plain_script("plain_pom.py", "cpu")
    print_row("speed_pom", "plain PyTorch", "cpu", f"{seconds:.1f}", loss)
    program = f"{GPU_PRELUDE}import plain_pom; print(plain_pom.one_model(plain_pom.Case('pom').table, 0)[0])"
    seconds = POM_MODEL_COUNT * float(time_command(sys.executable, "-c", program).output)
    print_row("speed_pom", "plain PyTorch, extrapolated", "cuda", f"{seconds:.0f}", "")


def benchmark_cxd(cases: Sequence[str]) -> None:
    """Time speed_cxd on its simulated table."""
    path = simulate_cxd_table()
    print_row = compare_runs("speed_cxd", SUITE / "specs" / "speed_cxd.tg", read_cxd_loss, "--data", path)
    for device in "cpu", "cuda":
        seconds, loss = time_plain_script("plain_cxd.py", device, path)
        print_row("speed_cxd", "plain PyTorch", device, f"{seconds:.1f}", loss)


def benchmark_finetuning(cases: Sequence[str]) -> None:
    """Time the fine-tuning of a text encoder on cebab_split."""
    encoder = os.environ.get("ENCODER", DEFAULT_ENCODER)
    spec = make_temporary_path("cebab_split.tg")
    spec.write_text((SUITE / "specs" / "encoders" / "cebab_split.tg").read_text().replace(DEFAULT_ENCODER, encoder))
    print_row = start_table(*COMPARISON_HEADERS)
    seconds, loss = time_plain_script("plain_finetune.py", "cuda", "cebab_split", encoder)
    print_row("cebab_split", "plain PyTorch", "cuda", f"{seconds:.1f}", loss)
    for device in "cuda", "cpu":
        result, run_directory = time_run(
            spec, "--data", DATA / "cebab_split.csv.gz", "--variant", "base", "--device", device
        )
        loss = score_run("cebab_split", run_directory)["loss"]
        print_row("cebab_split", "taskgraph", device, f"{result.seconds:.1f}", loss)


def write_mlp_spec(width: int) -> Path:
    """Write a simulated table, and a spec that trains 25 nets with two layers of `width` neurons on it."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((20_000, 100), np.float32)
    labels = features[:, 0] * features[:, 1] + rng.standard_normal(len(features)) > 0
    path = make_temporary_path("simulated.parquet")
    pd.DataFrame(features).add_prefix("x_").assign(y=labels).to_parquet(path)
    spec = make_temporary_path("simulated.tg")
    spec.write_text(f"""data "{path.as_posix()}" {{ split = folds(5) }}
        input x = "x_*"
        task y <- x {{ net = mlp({width}, {width}) }}
        train {{ members = 5, epochs = 20, batch = 256, patience = inf }}""")
    return spec


MODEL_SPECS: dict[str, Callable[[], Path]] = {
    "bike": partial(SUITE.joinpath, "specs", "bike.tg"),
    "census_income": partial(SUITE.joinpath, "specs", "census_income.tg"),
    "cebab": partial(SUITE.joinpath, "specs", "cebab.tg"),
    "musk2": partial(SUITE.joinpath, "specs", "levels", "musk2.tg"),
    "snips": partial(SUITE.joinpath, "specs", "levels", "snips.tg"),
    "mlp64": partial(write_mlp_spec, 64),
    "mlp256": partial(write_mlp_spec, 256),
    "mlp1024": partial(write_mlp_spec, 1024),
}


def benchmark_models(cases: Sequence[str]) -> None:
    """Time the base variant of each of `cases`, or else of all of `MODEL_SPECS`, on each device."""
    print_row = start_table("Case", "Seconds on the CPU", "On the GPU")
    for case in cases or MODEL_SPECS:
        spec = MODEL_SPECS[case]()
        results = [time_run(spec, "--variant", "base", "--device", device)[0] for device in ("cpu", "cuda")]
        print_row(case, *(f"{result.seconds:.1f}" for result in results))


PARTS = {"pom": benchmark_pom, "cxd": benchmark_cxd, "finetune": benchmark_finetuning, "models": benchmark_models}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS, PARTS, extra_cases=MODEL_SPECS)
