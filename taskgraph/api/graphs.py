"""`TaskGraph`, a validated spec for scripts and notebooks."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from taskgraph.api.runner import run_spec
from taskgraph.api.saved_run import Run, StrPath, emit_warnings, ensure_list
from taskgraph.diagnostics import Source, SpecError, make_error
from taskgraph.graph.plan import BASE_VARIANT, Plan, Spec
from taskgraph.graph.spec import build_spec
from taskgraph.syntax.parser import read_source

if TYPE_CHECKING:
    import pandas as pd

    from taskgraph.api.compiled import CompiledGraph

Settings = Mapping[str, object] | Iterable[str]
NO_TABLE = Path("(a data frame)")  # the placeholder path of a spec that names no table


def load(path: StrPath, settings: Settings = ()) -> TaskGraph:
    """Read and validate the spec file at `path`.

    `settings` are strings as `--set` takes them, or a mapping such as `{"train.epochs": 5}`.
    """
    return TaskGraph(read_source(Path(path)), Path(path).absolute().parent, format_settings(settings))


def loads(text: str, settings: Settings = (), folder: StrPath = ".") -> TaskGraph:
    """Parse and validate the spec `text`, whose paths are relative to `folder`. It need not name a table."""
    return TaskGraph(Source("spec", text), Path(folder).absolute(), format_settings(settings))


def format_settings(settings: Settings) -> tuple[str, ...]:
    """Return `settings` as `name=value` strings."""
    if isinstance(settings, Mapping):
        return tuple(f"{name}={_format_value(value)}" for name, value in settings.items())
    return tuple(ensure_list(settings))


def _format_value(value: object) -> str:
    """Format `value` in the spec language. A string is quoted only inside a list, so that "mlp(8)" is a net."""
    if isinstance(value, list | tuple):
        items = (
            json.dumps(item, ensure_ascii=False) if isinstance(item, str) else _format_value(item) for item in value
        )
        return f"[{', '.join(items)}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


@dataclass(frozen=True, repr=False)
class TaskGraph:
    """A validated spec. In a notebook, it is displayed as its graph."""

    source: Source
    folder: Path
    settings: tuple[str, ...] = ()
    spec: Spec = field(init=False, compare=False)

    def __post_init__(self) -> None:
        try:
            spec = self._build_spec(None)
        except SpecError:  # any error but a missing table is raised again below
            spec = None
        object.__setattr__(self, "spec", spec or self._build_spec(NO_TABLE))

    @property
    def variants(self) -> list[str]:
        """The names of the variants, `base` first."""
        return list(self.spec.plans)

    def set(self, settings: Settings) -> TaskGraph:
        """Return a copy with further `settings`."""
        return replace(self, settings=self.settings + format_settings(settings))

    def plan(self, variant: str = BASE_VARIANT) -> Plan:
        """Return the nodes and stages of `variant`, with every default filled in."""
        plans = self.spec.select([variant])
        if len(plans) > 1:
            raise make_error(f"`{variant}` is a sweep of {len(plans)} variants", hint=f'name one: "{plans[0].name}"')
        return plans[0]

    def run(
        self,
        data: pd.DataFrame | StrPath | None = None,
        *,
        variants: str | Iterable[str] = (),
        ablate: bool = False,
        baselines: bool = False,
        seeds: int | None = None,
        out: StrPath | None = None,
        jobs: int | None = None,
        device: str = "auto",
        cluster: Any = None,
        quiet: bool = False,
    ) -> Run:
        """Train and test the spec, and write a run directory, as `taskgraph run` does.

        `data` replaces the spec's table, `cluster` may be a Dask client, and `quiet` hides progress. The other
        parameters are the command's options of the same names.
        """
        graph = self if seeds is None else self.set({"train.seeds": seeds})
        spec, frame = graph.bind_data(data)
        return run_spec(
            spec,
            frame,
            variants=ensure_list(variants),
            ablate=ablate,
            baselines=baselines,
            out=None if out is None else Path(out),
            jobs=jobs,
            device=device,
            cluster=cluster,
            output=Console(stderr=True, quiet=quiet, force_jupyter=False, markup=False, emoji=False, highlight=False),
            warn=emit_warnings,
        )

    def compile(
        self, data: pd.DataFrame | StrPath | None = None, variant: str = BASE_VARIANT, seed: int = 0
    ) -> CompiledGraph:
        """Return `variant` as an untrained `nn.Module`, with initial weights drawn from `seed`.

        Its features are fitted on all of `data`, so pass only training rows.
        """
        from taskgraph.api.compiled import compile_graph

        spec, frame = self.set({"data.split": "none"}).bind_data(data)
        return compile_graph(spec, spec.plans[self.plan(variant).name], frame, seed)

    def draw(self, variant: str = BASE_VARIANT, *, plain: bool = False) -> Drawing:
        """Return a drawing of `variant`. A `plain` one omits the nodes' settings."""
        return Drawing(self.plan(variant), plain)

    def bind_data(self, data: pd.DataFrame | StrPath | None) -> tuple[Spec, pd.DataFrame | None]:
        """Return the spec with `data` as its table, and `data` itself if it is a DataFrame."""
        import pandas as pd

        if isinstance(data, str | PathLike):
            return self._build_spec(Path(data)), None
        if data is None and self.spec.base.data.file == NO_TABLE:
            raise make_error(
                "the spec names no table", hint='pass a DataFrame or a path, or add a line: data "file.csv"'
            )
        if not isinstance(data, pd.DataFrame | None):
            raise TypeError(f"data is a pandas DataFrame or a path, not {type(data).__name__}")
        return self.spec, data

    def _build_spec(self, table_path: Path | None) -> Spec:
        return build_spec(self.source, self.folder, self.settings, table_path)

    def __repr__(self) -> str:
        return repr(self.draw())

    def _repr_svg_(self) -> str:
        return self.draw()._repr_svg_()


@dataclass(frozen=True, repr=False)
class Drawing:
    """A drawing of a plan, displayed as an image in a notebook and as text at a prompt."""

    plan: Plan
    plain: bool = False

    def save(self, path: StrPath) -> None:
        """Write the drawing to `path`, which ends in .svg, .png, .pdf, .dot or .mmd."""
        from taskgraph.api.drawing import save_drawing

        save_drawing(self.plan, path, plain=self.plain)

    def __repr__(self) -> str:
        from taskgraph.api.drawing import draw_text

        return draw_text(self.plan, plain=self.plain).plain

    def _repr_svg_(self) -> str:
        from taskgraph.api.drawing import draw_svg

        return draw_svg(self.plan, plain=self.plain)
