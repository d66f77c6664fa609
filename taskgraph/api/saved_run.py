"""`Run` and `Model`: the results of a finished run, and its models for new rows."""

import html
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from taskgraph.diagnostics import Diagnostic, format_list, make_error, suggest_name
from taskgraph.graph.plan import BASE_VARIANT
from taskgraph.runtime.resources import translate_memory_errors
from taskgraph.serving.request_limits import MAX_MEGABYTES, MAX_RECORDS
from taskgraph.storage.overwriting import OutputFiles
from taskgraph.storage.run_record import load_saved_spec, read_finished_record

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    from fastapi import FastAPI

    from taskgraph.inference.ensemble import Ensemble
    from taskgraph.inference.input_rows import InputRows, OpenedRows
    from taskgraph.report.report import Report
    from taskgraph.report.table_formats import ResultTable
    from taskgraph.storage.results import Results
    from taskgraph.tables.table import Table

StrPath = str | PathLike[str]
Warn = Callable[[Iterable[Diagnostic]], None]
PREDICTION_SUFFIXES = (".csv", ".tsv", ".parquet", ".conllu")


class SpecWarning(UserWarning):
    """A warning about something valid but questionable in a spec or its data."""


def emit_warnings(diagnostics: Iterable[Diagnostic]) -> None:
    """Issue each of `diagnostics` as a `SpecWarning`."""
    for diagnostic in diagnostics:
        warnings.warn(str(diagnostic).removeprefix("warning: "), SpecWarning, stacklevel=4)


def ensure_list(names: str | Iterable[str]) -> list[str]:
    """Return `names` as a list, wrapping a single string."""
    return [names] if isinstance(names, str) else list(names)


class Run:
    """A finished run directory, whose path is `folder`. In a notebook, it is displayed as its report."""

    def __init__(self, folder: StrPath, results: Results | None = None, report: Report | None = None) -> None:
        self.folder = Path(folder).absolute()
        self._record = read_finished_record(Path(folder))
        self._results = results
        self._report = report
        self._spec = results.spec if results else load_saved_spec(self.folder, self._record)

    @property
    def variants(self) -> list[str]:
        """The names of the variants that were run."""
        return list(self._record.variants)

    @cached_property
    def results(self) -> Results:
        """The arrays from which the report is computed."""
        from taskgraph.storage.result_files import read_results

        return self._results or read_results(self.folder, self._record, self._spec)

    @cached_property
    def report(self) -> Report:
        """The run's report."""
        from taskgraph.report.report import build_report

        return self._report or build_report(self.results)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The report's tables, by name."""
        return self.report.tables

    @property
    def scores(self) -> pd.DataFrame:
        """The test scores, with a row for each variant, goal and metric. It is empty if there are no test rows."""
        import pandas as pd

        return self.tables.get("scores", pd.DataFrame())

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The predictions for the test rows, as in predictions.csv."""
        from taskgraph.inference.prediction_files import build_prediction_frame

        return build_prediction_frame(self.results.with_baselines)

    def model(
        self,
        variant: str | None = None,
        *,
        fold: str | int | None = None,
        seed: int | None = None,
        settings: Sequence[str] = (),
        accept_code: bool = False,
    ) -> Model:
        """Load the models of `variant`, or those of one `fold` or `seed`. `settings` change how new tables are read.

        A registered net or source that has changed since training is an error, unless `accept_code` is set.
        """
        from taskgraph.inference.ensemble import Ensemble

        variant = variant or (self.variants[0] if len(self.variants) == 1 else BASE_VARIANT)
        if variant not in self.variants:
            raise make_error(f"the run has no variant `{variant}`", hint=suggest_name(variant, self.variants))
        for setting in settings:
            if not setting.strip().startswith("data."):
                raise make_error(f"`{setting}` cannot change once the models are trained", hint="only data.OPTION can")
        spec = load_saved_spec(self.folder, self._record, tuple(settings)) if settings else self._spec
        fold = None if fold is None else str(fold)
        ensemble = Ensemble.load(self.folder, self._record, spec.plans[variant], fold, seed)
        return Model(replace(ensemble, registered=()) if accept_code else ensemble)

    def predict(
        self,
        data: InputRows,
        variant: str | None = None,
        *,
        given: str | Iterable[str] = (),
        accept: str | Iterable[str] = (),
    ) -> pd.DataFrame:
        """Predict the rows of `data`, as `model(variant).predict(data, given=given, accept=accept)` does."""
        return self.model(variant).predict(data, given=given, accept=accept)

    def importance(
        self,
        variant: str | None = None,
        *,
        data: pd.DataFrame | StrPath | None = None,
        tasks: str | Iterable[str] = (),
        accept_code: bool = False,
    ) -> pd.DataFrame:
        """Return the permutation importance of the inputs and feeds of `tasks`, on the test rows of `variant`.

        `data` is the training table, which is needed if it was a DataFrame or has moved.
        """
        import pandas as pd

        table = Path(data) if isinstance(data, str | PathLike) else data
        importance = self.build_importance_table(
            variant, table, ensure_list(tasks), accept_code, emit_warnings, _ignore_progress
        )
        return pd.DataFrame(importance.records)

    def build_importance_table(
        self,
        variant: str | None,
        data: pd.DataFrame | Path | None,
        tasks: Sequence[str],
        accept_code: bool,
        warn: Warn,
        progress: Callable[[float], None],
    ) -> ResultTable:
        """Measure `importance` as a printable table, reporting to the callbacks `warn` and `progress`."""
        from taskgraph.api.explanations import compute_importance

        def load_ensemble(fold: str | None) -> Ensemble:
            return self.model(variant, fold=fold, seed=0, accept_code=accept_code).ensemble

        return compute_importance(self.folder, self.results, load_ensemble, data, tasks, warn, progress)

    def explain(
        self,
        data: InputRows,
        variant: str | None = None,
        *,
        tasks: str | Iterable[str] = (),
        joins: Mapping[str, StrPath] | None = None,
        accept: str | Iterable[str] = (),
        accept_code: bool = False,
    ) -> pd.DataFrame:
        """Attribute the predictions of `tasks` for each row of `data` to its inputs.

        The result also shows each prediction with an intermediate task corrected. `joins` and `accept` are those of
        `Model.predict`.
        """
        import pyarrow as pa

        from taskgraph.api.explanations import NewRows, explain_rows
        from taskgraph.inference.input_rows import open_rows

        model = self.model(variant, accept_code=accept_code)
        with open_rows(data) as rows:
            new_rows = NewRows(rows, _as_paths(joins), ensure_list(accept))
            _, parts = explain_rows(
                self.results, model.ensemble, new_rows, ensure_list(tasks), emit_warnings, _ignore_progress
            )
            return pa.concat_tables(parts).to_pandas()

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {format_list(self.variants)}>"

    def _repr_html_(self) -> str:
        """Return the report in an iframe, which isolates its styles from the notebook's."""
        page = html.escape(self.report.html())
        return f'<iframe srcdoc="{page}" sandbox style="width: 100%; height: 48em; border: 0"></iframe>'


class Model:
    """An ensemble of saved models. Their weights are loaded once, for any number of calls."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble

    def predict(
        self,
        data: InputRows,
        *,
        given: str | Iterable[str] = (),
        joins: Mapping[str, StrPath] | None = None,
        accept: str | Iterable[str] = (),
    ) -> pd.DataFrame:
        """Predict every task for each row of `data`, keeping the index of a DataFrame.

        The `given` tasks pass on their true label. `joins` maps the spec's joined files to new ones. A column that has
        drifted from the training data is an error, unless `accept` names it.
        """
        import pandas as pd
        import pyarrow as pa

        predictions = pa.concat_tables(self._iter_predictions(data, given, joins, accept, emit_warnings)).to_pandas()
        options = self.ensemble.plan.data.options
        preserves_rows = not (options.pool or options.rows)
        if isinstance(data, pd.DataFrame) and preserves_rows:
            return predictions.set_axis(data.index)
        return predictions

    def predict_to(
        self,
        out: StrPath | BinaryIO,
        data: InputRows,
        *,
        given: str | Iterable[str] = (),
        joins: Mapping[str, StrPath] | None = None,
        accept: str | Iterable[str] = (),
        warn: Warn = emit_warnings,
    ) -> int:
        """Stream the predictions for `data` to `out`, and return the number of rows.

        A path is written atomically. `warn` receives any warnings, and the other parameters are those of `predict`.
        """
        from taskgraph.inference.conllu_writer import write_conllu
        from taskgraph.inference.input_rows import open_rows
        from taskgraph.inference.prediction_files import write_table

        if not isinstance(out, str | PathLike):
            return write_table(self._iter_predictions(data, given, joins, accept, warn), out, ".csv")
        path = Path(out)
        if path.suffix.lower() not in PREDICTION_SUFFIXES:
            raise make_error(
                f"cannot tell a format from the name {path.name}",
                hint=f"end it with {format_list(PREDICTION_SUFFIXES)}",
            )
        for source in data, *(joins or {}).values():
            if isinstance(source, str | PathLike) and path.exists() and Path(source).exists() and path.samefile(source):
                raise make_error(
                    f"the predictions would replace {path}, which is their input", hint="choose another name"
                )
        output = OutputFiles([path], "predictions")
        with output.replace() as (temporary_path,), temporary_path.open("wb") as file, open_rows(data) as rows:
            parts = self._iter_predictions(rows, given, joins, accept, warn)
            if path.suffix.lower() == ".conllu":
                return write_conllu(self.ensemble.plan, self._iter_input_tables(rows, joins), parts, file)
            return write_table(parts, file, path.suffix.lower())

    def app(
        self,
        *,
        given: str | Iterable[str] = (),
        accept: str | Iterable[str] = (),
        max_rows: int = MAX_RECORDS,
        max_megabytes: float = MAX_MEGABYTES,
    ) -> FastAPI:
        """Return the ASGI app of `taskgraph serve`.

        `max_rows` and `max_megabytes` limit each request, and `given` and `accept` are those of `predict`.
        """
        from taskgraph.serving.app import make_app

        emit_warnings(self.ensemble.check_code())
        return make_app(self.ensemble, ensure_list(given), ensure_list(accept), max_rows, max_megabytes)

    def export(self, path: StrPath) -> list[Path]:
        """Export to `path`, a .onnx or .pt2 file, with a .json description beside it. Return both paths."""
        from taskgraph.export.export_files import export_model

        emit_warnings(self.ensemble.check_code())
        return export_model(self.ensemble, Path(path))

    def export_inputs(self, data: pd.DataFrame | StrPath, strings: bool = False) -> dict[str, np.ndarray]:
        """Return the exported model's input arrays for `data`. Set `strings` for ONNX, which takes text categories."""
        from taskgraph.export.export_files import build_input_arrays

        emit_warnings(self.ensemble.check_code())
        return build_input_arrays(self.ensemble, Path(data) if isinstance(data, str | PathLike) else data, strings)

    def _iter_predictions(
        self,
        data: InputRows,
        given: str | Iterable[str],
        joins: Mapping[str, StrPath] | None,
        accept: str | Iterable[str],
        warn: Warn,
    ) -> Iterator[pa.Table]:
        from taskgraph.inference.table_prediction import predict_table

        join_paths = _as_paths(joins)
        warn(self.ensemble.check_code())
        with translate_memory_errors():
            yield from predict_table(self.ensemble, data, ensure_list(given), join_paths, ensure_list(accept), warn)

    def _iter_input_tables(self, rows: OpenedRows, joins: Mapping[str, StrPath] | None) -> Iterator[Table]:
        from taskgraph.inference.table_prediction import iter_input_tables

        join_paths = _as_paths(joins)
        return iter_input_tables(self.ensemble, rows.source, (), join_paths, rows.base_directory)

    def __repr__(self) -> str:
        tasks = format_list(self.ensemble.architecture.outputs)
        return f"<Model {self.ensemble.plan.name}: the mean of {len(self.ensemble.members)}, for {tasks}>"


def open_run(folder: StrPath) -> Run:
    """Open the run directory `folder`, from this machine or another. No code in it is executed."""
    return Run(folder)


def _as_paths(joins: Mapping[str, StrPath] | None) -> dict[str, Path]:
    return {name: Path(path) for name, path in (joins or {}).items()}


def _ignore_progress(fraction: float) -> None:
    """Discard a progress update, where there is no progress bar."""
