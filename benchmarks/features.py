"""Times each feature on each kind of input: as a command, as a call from Python, and with the standard libraries.

All times are CPU seconds on one thread. `speed.py features` runs it. Run as `features.py taskgraph|baseline KIND
DIRECTORY`, it times the calls of one workflow.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from harness import get_child_cpu_seconds, make_temporary_path, start_table, time_command, time_taskgraph
from input_kinds import INPUT_KINDS, build_request_bodies, write_case

FEATURES = "run", "predict", "explain", "export", "serve", "report"


class TaskgraphWorkflow:
    """Each of `FEATURES` through the Python API, on the case in `directory`."""

    def __init__(self, directory: Path) -> None:
        from taskgraph import load

        self.directory = directory
        self.graph = load(directory / "spec.tg")

    def train(self):
        """Train the spec, and predict its test rows."""
        self.run = self.graph.run(out=self.directory / "api_run", jobs=1, quiet=True)

    def compute_test_loss(self):
        """Return the log-loss on the test rows."""
        return self.run.scores.query("variant == 'base' and metric == 'log_loss'")["value"].item()

    def predict(self):
        """Write predictions for the new rows."""
        self.run.model().predict_to(self.directory / "api_predictions.csv", self.directory / "new.parquet")

    def explain(self):
        """Compute feature importances."""
        self.run.importance()

    def export(self):
        """Export the model to ONNX."""
        self.run.model().export(self.directory / "api_model.onnx")

    def create_app(self):
        """Return an ASGI application that serves the model."""
        return self.run.model().app()

    def write_report(self):
        """Write the report from the saved run."""
        from taskgraph import open_run

        open_run(self.run.folder).report.write(self.directory / "api_report")


def time_calls(implementation: str, kind: str, directory: Path) -> dict[str, float]:
    """Return the CPU seconds of startup and of each feature in `implementation`, and its test loss.

    The calls are made in order, as in a notebook, so each pays for the imports that it is the first to need.
    """
    if implementation == "baseline":
        from library_baseline import BaselineWorkflow

        workflow = BaselineWorkflow(kind, directory)
    else:
        workflow = TaskgraphWorkflow(directory)
    seconds = {"startup": time.process_time()}

    def serve_requests() -> None:
        from fastapi.testclient import TestClient

        headers = {"Content-Type": "application/json"}
        with TestClient(workflow.create_app(), "http://127.0.0.1", headers=headers) as client:
            for body in build_request_bodies(directory):
                client.post("/predict", content=body).raise_for_status()

    calls = workflow.train, workflow.predict, workflow.explain, workflow.export, serve_requests, workflow.write_report
    for feature, call in zip(FEATURES, calls, strict=True):
        start = time.process_time()
        call()
        seconds[feature] = time.process_time() - start
    return seconds | {"loss": workflow.compute_test_loss()}


def time_commands(directory: Path) -> dict[str, float]:
    """Return the CPU seconds of the command for each feature, on the case in `directory`."""
    from serving import start_server

    run_directory = directory / "run"
    commands = {
        "run": [directory / "spec.tg", "--out", run_directory, "--jobs", 1],
        "predict": [run_directory, directory / "new.parquet", "-o", directory / "predicted.csv"],
        "explain": [run_directory],
        "export": [run_directory, "-o", directory / "model.onnx"],
        "report": [run_directory, "-o", directory / "report"],
    }
    seconds = {
        name: time_taskgraph(name, *arguments, thread_count=1).cpu_seconds for name, arguments in commands.items()
    }
    start = get_child_cpu_seconds()
    with start_server("-m", "taskgraph", "serve", run_directory, "--port", 0) as send_request:
        for body in build_request_bodies(directory):
            send_request(body)
    return seconds | {"serve": get_child_cpu_seconds() - start}


def benchmark_features(cases: Sequence[str]) -> None:
    """Print the times of taskgraph and of the baseline on the input kinds in `cases`, or else on all.

    A baseline script is taken to cost its startup and its call, as if loading its models were free.
    """
    command_rows = []
    python_rows = []
    for kind, input_kind in INPUT_KINDS.items():
        if cases and kind not in cases:
            continue
        for row_count in input_kind.row_counts:
            directory = make_temporary_path(kind)
            write_case(kind, row_count, directory)
            os.environ["TASKGRAPH_CACHE"] = str(make_temporary_path())
            command_times = time_commands(directory)
            os.environ["TASKGRAPH_CACHE"] = str(make_temporary_path())
            api_times = _time_calls_in_subprocess("taskgraph", kind, directory)
            baseline_times = _time_calls_in_subprocess("baseline", kind, directory)
            script_times = {name: baseline_times[name] + baseline_times["startup"] for name in FEATURES}
            api_times["run"] += api_times["startup"]
            baseline_times["run"] += baseline_times["startup"]
            losses = f"{api_times['loss']:.3f} / {baseline_times['loss']:.3f}"
            command_rows.append([kind, f"{row_count:,}", *_format_pairs(command_times, script_times), losses])
            python_rows.append([kind, f"{row_count:,}", *_format_pairs(api_times, baseline_times)])
    print_row = start_table("Command", "Rows", *FEATURES, "Test loss")
    for cells in command_rows:
        print_row(*cells)
    print_row = start_table("Python", "Rows", *FEATURES)
    for cells in python_rows:
        print_row(*cells)


def _time_calls_in_subprocess(implementation: str, kind: str, directory: Path) -> dict[str, float]:
    return time_command(sys.executable, __file__, implementation, kind, directory, thread_count=1).parse_last_line()


def _format_pairs(taskgraph_times: dict[str, float], baseline_times: dict[str, float]) -> list[str]:
    return [f"{_format_seconds(taskgraph_times[name])} / {_format_seconds(baseline_times[name])}" for name in FEATURES]


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2f}" if seconds < 1 else f"{seconds:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("implementation", choices=["taskgraph", "baseline"])
    parser.add_argument("kind", choices=INPUT_KINDS)
    parser.add_argument("directory", type=Path)
    print(json.dumps(time_calls(**vars(parser.parse_args()))))
