"""Times `taskgraph serve` against FastAPI around scikit-learn pipelines with LightGBM, for one row and a thousand.

    python benchmarks/serving.py                     trains three of the suite's tables first
    python benchmarks/serving.py RUN TABLE [VARIANT] times a run of your own, whose inputs are numbers and categories

The peer has a pipeline for each of the run's models and tasks, with LightGBM's default of 100 trees, and it checks no
types. Each server has one thread, and the two alternate on the same requests.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import contextmanager
from http.client import HTTPConnection

import numpy as np
import pandas as pd
import psutil
from harness import DATA, copy_suite_spec, start_table, time_run

CASES = [  # (case, variant, split)
    ("support2", "base", "folds(5)"),
    ("support2", "flat", "folds(5)"),
    ("cardiotocography", "flat", "folds(5)"),
    ("support2", "flat", "none"),
    ("bike", "flat", "none"),
]
REQUEST_COUNTS = {1: 20, 1000: 7}  # by rows in a request
HEADERS = "Model", "Models × tasks", "Rows", "Median latency, ours and the peer's", "CPU time"


def serve_peer(run_directory, table_path, variant):
    """Fit the peer's pipelines to `table_path`, for the tasks of `variant` in `run_directory`, and serve them."""
    from fastapi import FastAPI, Request
    from fastapi.responses import JSONResponse
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    import taskgraph
    from taskgraph.features.replay import list_required_columns
    from taskgraph.serving.http_server import run_server

    ensemble = taskgraph.open_run(run_directory).model(variant).ensemble
    table = pd.read_csv(table_path)
    columns = list(list_required_columns(ensemble.layouts))
    text_columns = list(table[columns].select_dtypes(exclude="number"))
    dtypes = {name: object if name in text_columns else float for name in columns}

    def fit_pipeline(output, seed):
        rows = table.dropna(subset=list(output.columns)).sample(frac=0.8, random_state=seed)
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        estimator_class = LGBMClassifier if output.classes else LGBMRegressor
        transformer = make_column_transformer((encoder, text_columns), remainder="passthrough")
        pipeline = make_pipeline(transformer, estimator_class(n_jobs=1, verbosity=-1))
        return pipeline.fit(rows[columns].astype(dtypes), rows[output.columns[0]])

    outputs = ensemble.architecture.outputs
    seeds = range(len(ensemble.members))
    pipelines_by_task = {task: [fit_pipeline(output, seed) for seed in seeds] for task, output in outputs.items()}
    app = FastAPI()

    @app.post("/predict")
    async def predict(request: Request):
        rows = pd.DataFrame(await request.json(), columns=columns).astype(dtypes)
        predictions = {}
        for task, pipelines in pipelines_by_task.items():
            if outputs[task].classes:
                probabilities = np.mean([pipeline.predict_proba(rows) for pipeline in pipelines], 0)
                classes = pipelines[0].classes_
                predictions[task] = classes[probabilities.argmax(1)]
                predictions |= {f"{task}:{name}": values for name, values in zip(classes, probabilities.T, strict=True)}
            else:
                predictions[task] = np.mean([pipeline.predict(rows) for pipeline in pipelines], 0)
        return JSONResponse(pd.DataFrame(predictions).to_dict("records"))

    run_server(app, "127.0.0.1", 0, lambda line: print(line, file=sys.stderr, flush=True))


@contextmanager
def start_server(*arguments):
    """Start Python with `arguments` as a server, and yield a function that posts a body to it.

    The function returns the latency and the server's CPU time, in seconds.
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.PIPE, env=environment) as process:
        try:
            connection = HTTPConnection("127.0.0.1", _wait_for_port(process))
            monitor = psutil.Process(process.pid)

            def send_request(body):
                cpu_start = sum(monitor.cpu_times()[:2])
                start = time.perf_counter()
                connection.connect()  # for each request, since a server closes an idle connection
                connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                content = response.read()
                latency = time.perf_counter() - start
                connection.close()
                assert response.status == 200, content
                return latency, sum(monitor.cpu_times()[:2]) - cpu_start

            yield send_request
        finally:
            process.terminate()


def _wait_for_port(process: subprocess.Popen) -> int:
    """Return the port that the server `process` logs. If it exits first, exit with its log."""
    log = b""
    for line in process.stderr:
        log += line
        if match := re.search(rb":(\d+)/predict", log):
            return int(match[1])
    raise SystemExit(log.decode())


def compare_servers(print_row, name, run_directory, table_path, variant="base"):
    """Print a row `name` for each request size, with rows of `table_path` sent to both servers."""
    import taskgraph

    ensemble = taskgraph.open_run(run_directory).model(variant).ensemble
    table = pd.read_csv(table_path)
    model_size = f"{len(ensemble.members)} × {len(ensemble.architecture.outputs)}"
    with (
        start_server("-m", "taskgraph", "serve", run_directory, "--variant", variant, "--port", 0) as send_request,
        start_server(__file__, "--peer", run_directory, table_path, variant) as send_peer_request,
    ):
        for row_count, request_count in REQUEST_COUNTS.items():
            samples = (table.sample(row_count, replace=True, random_state=seed) for seed in range(1 + request_count))
            bodies = [sample.to_json(orient="records").encode() for sample in samples]
            # The axes are (request, server, clock). The first request is a warm-up.
            milliseconds = np.array([(send_request(body), send_peer_request(body)) for body in bodies])[1:] * 1000
            latencies = np.median(milliseconds[:, :, 0], 0)
            cpu_times = milliseconds[:, :, 1].mean(0)
            cells = [f"{ours:.0f} and {peer:.0f} ms: {peer / ours:.1f}×" for ours, peer in (latencies, cpu_times)]
            print_row(name, model_size, f"{row_count:,}", *cells)


def benchmark_serving(cases: Sequence[str]) -> None:
    """Train each of `CASES`, and compare the servers on it."""
    print_row = start_table(*HEADERS)
    for case, variant, split in CASES:
        _, run_directory = time_run(copy_suite_spec(case), "--variant", variant, "--set", f"data.split={split}")
        compare_servers(print_row, f"{case}, {variant}", run_directory, DATA / f"{case}.csv.gz", variant)


def main() -> None:
    """Compare the servers on the run that the command line names, or else on the suite's cases."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?")
    parser.add_argument("table", nargs="?")
    parser.add_argument("variant", nargs="?", default="base")
    parser.add_argument("--peer", action="store_true", help="only start the peer's server")
    options = parser.parse_args()
    if (options.run or options.peer) and not options.table:
        parser.error("give both a run and a table")
    if options.peer:
        serve_peer(options.run, options.table, options.variant)
    elif options.run:
        compare_servers(start_table(*HEADERS), options.run, options.run, options.table, options.variant)
    else:
        benchmark_serving(())


if __name__ == "__main__":
    main()
