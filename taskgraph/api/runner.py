"""The driver from a spec to its report, shared by the command line and the Python API.

Each step is imported when it is reached, so that an error in the spec is reported before pandas and torch have loaded.
"""

import gc
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from taskgraph.api.saved_run import Run
from taskgraph.diagnostics import Diagnostic
from taskgraph.graph import registry
from taskgraph.graph.ablations import add_ablations, find_dropped_tasks
from taskgraph.graph.plan import BASE_VARIANT, Plan, Spec
from taskgraph.runtime.progress import show_progress
from taskgraph.runtime.resources import translate_memory_errors

if TYPE_CHECKING:
    import pandas as pd

    from taskgraph.storage.results import Results

GC_THRESHOLD = 100_000  # allocations between garbage collections; importing torch makes a million


@contextmanager
def _allow_memmap() -> Iterator[None]:
    """Enter `allow_memmap`, which is imported late because it needs NumPy."""
    from taskgraph.runtime.memmap import allow_memmap

    with allow_memmap():
        yield


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """Collect garbage less often within the context, unless collection is disabled."""
    previous_thresholds = gc.get_threshold()
    if previous_thresholds[0]:
        gc.set_threshold(max(previous_thresholds[0], GC_THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)


@_raise_gc_threshold()
@translate_memory_errors()
@_allow_memmap()
def run_spec(
    spec: Spec,
    frame: pd.DataFrame | None,
    *,
    variants: Sequence[str],
    ablate: bool,
    baselines: bool,
    out: Path | None,
    jobs: int | None,
    device: str,
    cluster: Any,
    output: Console,
    warn: Callable[[Iterable[Diagnostic]], None],
) -> Run:
    """Train the `variants` of `spec`, or all if there are none, and write the run directory `out` with its report.

    `frame` replaces the spec's table. Progress and notes are printed to `output`, and warnings are passed to `warn`.
    The other parameters are the options of `taskgraph run`.
    """
    spec, plans = _select_plans(spec, variants, ablate)

    # Read the table, and derive its labels, folds and raw features.
    from taskgraph.features.prepare import prepare_variants
    from taskgraph.runtime.devices import ComputeResources

    start_time = time.perf_counter()
    with _import_torch_in_background():
        variant_data, warnings = prepare_variants(
            spec, plans, frame, machine=ComputeResources(jobs, device if cluster is None else "cpu")
        )

    # Compile the graphs to nets, and plan their training phases.
    from taskgraph.encoders.encoder_runner import release_encoders_on_exit
    from taskgraph.experiment.experiment import Experiment
    from taskgraph.report.report import Report, build_report

    experiment = Experiment(spec, variant_data, warnings, start_time)
    print_message = partial(output.print, soft_wrap=True)
    warn(experiment.warnings)
    for note in experiment.notes:
        print_message(str(note))

    # Train and test the models. The report is written before the run directory is marked as finished.
    reports: list[Report] = []

    def write_report(results: Results, run_directory: Path) -> None:
        reports.append(build_report(results))
        reports[0].write(run_directory)

    with show_progress(output) as progress, release_encoders_on_exit():
        results = experiment.run(
            out,
            jobs,
            device,
            progress,
            cluster=cluster,
            publish=write_report,
            print_message=print_message,
            baselines=baselines,
            importance=True,
        )
    return Run(results.directory, results, *reports)


def _select_plans(spec: Spec, variants: Sequence[str], ablate: bool) -> tuple[Spec, list[Plan]]:
    """Return `spec`, with ablation variants added if `ablate` is set, and the plans to train."""
    if ablate:
        spec = add_ablations(spec)
        ablations = [name for name, plan in spec.plans.items() if find_dropped_tasks(spec.base, plan)]
        if variants:
            variants = [*variants, BASE_VARIANT, *ablations]
    return spec, spec.select(variants)


@contextmanager
def _import_torch_in_background() -> Iterator[None]:
    """Import torch in a thread, since that takes seconds in which another core can read the table.

    This is skipped if a user's source is registered: some libraries inspect `sys.modules`, and would find torch
    partly initialized.
    """
    with ThreadPoolExecutor(1) as executor:
        if not any(kind == "source" for kind, _ in registry.REGISTERED):
            executor.submit(import_module, "torch")
        yield
