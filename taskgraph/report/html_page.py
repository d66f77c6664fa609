"""report.html: a self-contained page, with no scripts and no external resources."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from taskgraph.diagnostics import SpecError, format_list
from taskgraph.evaluation.families import is_simulated
from taskgraph.evaluation.findings import Findings
from taskgraph.report import formatting, metrics_json, plots
from taskgraph.report.charts import Chart
from taskgraph.report.importance_section import KINDS_BY_CHART, build_importance_charts
from taskgraph.report.plots import Picture
from taskgraph.report.table_formats import ResultTable, TextTable
from taskgraph.report.verdict import Verdict
from taskgraph.visualization.graph_figure import build_figure
from taskgraph.visualization.graphviz_renderer import to_picture

MAX_CHARTS_PER_SECTION = 160  # once a section has more, the remaining variants get none
MAX_TABLE_ROWS = 400
MAX_GRAPHS = 4
MAX_EXPANDED_IMPORTANCE_PANELS = 4


@dataclass
class Panel:
    """Tables and pictures that are laid out together. A panel with a title is collapsible."""

    texts: Sequence[TextTable] = ()
    pictures: Sequence[Picture] = ()
    title: str = ""
    is_collapsed: bool = False
    note: str = ""


class Page:
    """The panels of each section of the page, for `findings` and their `tables`."""

    def __init__(self, findings: Findings, tables: Mapping[str, ResultTable]) -> None:
        self.findings = findings
        self.variants = findings.results.variants
        self.texts = defaultdict(list, {name: table.texts for name, table in tables.items()})
        # The panels of these variants are expanded at first.
        self.reference_names = [family.reference.name for family in findings.families] or list(self.variants)[:1]
        # The keys are the ids of the sections, for which the template has the headings.
        panels_by_section: dict[str, Iterable[Panel]] = {
            "comparison": self._build_comparison_panels(),
            "ablations": self._build_ablation_panels(),
            "graph": self._build_graph_panels(),
            "importance": self._build_importance_panels(),
            "interventions": self._build_intervention_panels(),
            "sweeps": self._build_sweep_panels(),
            "choices": [Panel([text]) for text in self.texts["choices"]],
            "classes": self._build_class_panels(),
            "ranking": self._build_ranking_panels(),
            "curves": self._plot_each_variant(plots.plot_learning_curves),
            "constraints": [Panel(self.texts["constraints"]), *self._plot_each_variant(plots.plot_gates)],
            "confusion": self._plot_each_variant(plots.plot_confusion),
            "calibration": self._plot_each_variant(plots.plot_calibration),
            "subgroups": self._build_subgroup_panels(),
        }
        self.sections: dict[str, list[Panel]] = {}
        for section, panels in panels_by_section.items():
            nonempty_panels = [panel for panel in panels if panel.texts or panel.pictures or panel.note]
            if nonempty_panels:
                self.sections[section] = nonempty_panels

    def list_pictures(self, include_collapsed: bool) -> list[Picture]:
        """Return the pictures of the expanded panels and then, with `include_collapsed`, those of the others."""
        panels = [panel for section in self.sections.values() for panel in section]
        selected = [panel for panel in panels if not panel.is_collapsed]
        if include_collapsed:
            selected += [panel for panel in panels if panel.is_collapsed]
        return [picture for panel in selected for picture in panel.pictures]

    def render(self, verdict: Verdict) -> str:
        """Return the HTML of the page, headed by `verdict`."""
        environment = Environment(
            loader=PackageLoader("taskgraph.report"), autoescape=True, trim_blocks=True, undefined=StrictUndefined
        )
        names_by_setup = defaultdict(list)
        for name in self.variants:
            names_by_setup[tuple(metrics_json.describe_setup(self.findings, name).items())].append(name)
        return environment.get_template("report.html").render(
            results=self.findings.results,
            spec_name=Path(self.findings.results.spec.source.name).name,
            is_simulated=self.findings.is_simulated,
            table_names=format_list(dict.fromkeys(variant.table for variant in self.variants.values())),
            conclusions=verdict.conclusions,
            caveats=verdict.caveats,
            notes=verdict.notes,
            sections=self.sections,
            setups=[(format_list(names), dict(setup)) for setup, names in names_by_setup.items()],
            get_display_name=self.findings.get_display_name,
            max_rows=MAX_TABLE_ROWS,
        )

    def _build_comparison_panels(self) -> Iterator[Panel]:
        findings = self.findings
        yield Panel([*self.texts["scores"], *self.texts["validation"]])
        compared_families = [family for family in findings.families if len(family.variants) > 1]
        for family, text in zip(compared_families, self.texts["comparisons"], strict=True):
            comparisons = [
                (findings.get_display_name(variant.name), findings.primary_comparisons[variant.name])
                for variant in family.variants[1:]
            ]
            name = family.reference.name
            title = f"Against {findings.get_display_name(name)}"
            yield Panel([text], [plots.plot_differences(f"comparison-{name}", title, comparisons)])
        yield Panel(self.texts["differences"], title="Every metric and goal", is_collapsed=True)
        yield Panel(self.texts["baselines"], title="Against the majority class or the mean", is_collapsed=True)

    def _build_ablation_panels(self) -> Iterator[Panel]:
        comparisons = [
            (formatting.format_dropped_tasks([self.findings.get_display_name(task) for task in tasks]), comparison)
            for tasks, comparison in self.findings.ablations.items()
        ]
        if comparisons:
            picture = plots.plot_differences("ablations", "What each task is worth", comparisons)
            yield Panel(self.texts["ablations"], [picture])

    def _build_graph_panels(self) -> Iterator[Panel]:
        for name in self.reference_names[:MAX_GRAPHS]:
            drawing = metrics_json.describe_drawing(self.findings, name)
            try:
                figure = build_figure(self.variants[name].plan, drawing["notes"], drawing["losses"])
                chart = Chart(to_picture(figure, "svg").decode(), partial(to_picture, figure, "pdf"))
            except SpecError as error:
                yield Panel(title=name, note=f"Not drawn, because {error.diagnostics[0].message}.")
            else:
                yield Panel(pictures=[Picture(f"graph-{name}", chart)], title=name)
        yield Panel(self.texts["tasks"], title="Every task's scores", is_collapsed=True)

    def _build_importance_panels(self) -> Iterator[Panel]:
        if not self.variants:
            return
        variant = next(iter(self.variants.values()))
        task_pictures = list(build_importance_charts(variant).items())[: MAX_CHARTS_PER_SECTION // len(KINDS_BY_CHART)]
        for index, (task, pictures) in enumerate(task_pictures):
            is_collapsed = index >= MAX_EXPANDED_IMPORTANCE_PANELS or task not in variant.plan.goals
            yield Panel(pictures=pictures, title=self.findings.get_display_name(task), is_collapsed=is_collapsed)
        yield Panel(self.texts["importance"], title="As tables", is_collapsed=True)

    def _build_intervention_panels(self) -> Iterator[Panel]:
        names = dict.fromkeys(comparison.variant.name for comparison in self.findings.interventions)
        for name, text in zip(names, self.texts["interventions"], strict=True):
            yield Panel([text], title=name, is_collapsed=name not in self.reference_names)

    def _build_sweep_panels(self) -> Iterator[Panel]:
        for sweep, text in zip(self.findings.sweeps, self.texts["sweeps"], strict=True):
            yield Panel([text], list(plots.plot_sweep_curves(self.findings, sweep)))

    def _build_class_panels(self) -> Iterator[Panel]:
        yield Panel(self.texts["columns"])
        texts_by_variant = defaultdict(list)
        for (name, _), text in zip(self.findings.class_scores, self.texts["classes"], strict=True):
            texts_by_variant[name].append(text)
        for name, texts in texts_by_variant.items():
            yield Panel(texts, title=name, is_collapsed=name not in self.reference_names)

    def _build_ranking_panels(self) -> Iterator[Panel]:
        for family in self.findings.families:
            yield Panel(pictures=list(plots.plot_compared_ranking(self.findings, family)))
        yield from self._plot_each_variant(plots.plot_ranking)
        yield Panel(self.texts["thresholds"])

    def _build_subgroup_panels(self) -> Iterator[Panel]:
        subgroups_by_chart = defaultdict(list)
        for subgroup in self.findings.subgroups:
            if subgroup.variant.name in self.reference_names:
                subgroups_by_chart[subgroup.variant.name, subgroup.column].append(subgroup)
        pictures: list[Picture] = []
        for subgroups in subgroups_by_chart.values():
            pictures += plots.plot_subgroup_scores(self.findings, subgroups)
        yield Panel(pictures=pictures)
        yield Panel(self.texts["subgroups"])
        names = dict.fromkeys(gap.comparison.variant.name for gap in self.findings.gaps)
        for name, text in zip(names, self.texts["gaps"], strict=True):
            title = f"Gaps in {self.findings.get_display_name(name)}"
            yield Panel([text], title=title, is_collapsed=name not in self.reference_names)

    def _plot_each_variant(self, plot: Callable[[Findings, str, bool], Iterable[Picture]]) -> Iterator[Panel]:
        """Yield a panel of the pictures of `plot` for each variant, references first, up to the section's limit."""
        names = list(dict.fromkeys([*self.reference_names, *self.variants]))
        chart_count = 0
        for index, name in enumerate(names):
            if chart_count > MAX_CHARTS_PER_SECTION:
                yield Panel(note=f"See metrics.json for {formatting.format_count(len(names) - index, 'more variant')}.")
                return
            pictures = list(plot(self.findings, name, is_simulated(self.variants[name].table)))
            is_collapsed = chart_count > 0 and name not in self.reference_names
            yield Panel(pictures=pictures, title=name, is_collapsed=is_collapsed)
            chart_count += len(pictures)
