"""The tables and charts of feature importance."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from taskgraph.evaluation.families import is_simulated
from taskgraph.evaluation.findings import Findings
from taskgraph.evaluation.importance_tests import SIGNIFICANT, TestedImportance, rank_importance
from taskgraph.report import formatting
from taskgraph.report.charts import COLORS, Point
from taskgraph.report.plots import Picture
from taskgraph.report.small_charts import draw_ranked_chart
from taskgraph.report.table_formats import Record, ResultTable, TextTable
from taskgraph.report.table_records import get_interval_fields, make_variant_record
from taskgraph.storage.results import VariantResult
from taskgraph.visualization.style import FRAME_COLOR

# The number of features of one kind that are shown.
MAX_FEATURES_PER_GOAL = 12
MAX_FEATURES_PER_INTERMEDIATE_TASK = 5
KINDS_BY_CHART = {"inputs and tasks": ("input", "task"), "columns": ("column",), "words": ("word",)}


def build_first_importance_table(findings: Findings) -> ResultTable:
    """Tabulate the importances of the first variant in `findings`, the only one for which a run measures them."""
    variants = list(findings.results.variants.values())
    return build_importance_table(variants[0]) if variants else ResultTable()


def build_importance_table(variant: VariantResult, tasks: Sequence[str] = ()) -> ResultTable:
    """Tabulate the importances of `variant`, with a text for each of `tasks`, by default all with the goals first.

    Tasks that are named in `tasks` show as many features as goals do.
    """
    table = ResultTable()
    display_names = variant.plan.display_names
    for task, features_by_kind in _rank_by_task(variant, tasks).items():
        all_features = [feature for features in features_by_kind.values() for feature in features]
        table.records += [_make_record(variant, feature) for feature in all_features]
        limit = MAX_FEATURES_PER_GOAL if tasks or task in variant.plan.goals else MAX_FEATURES_PER_INTERMEDIATE_TASK
        test_rows = formatting.format_count(all_features[0].importance.rows, "test row")
        caption = (
            f"Importance for {display_names.get(task, task)}: the skill that it loses when a feature is shuffled or a "
            f"word is removed, on {test_rows}, ± the 95% interval. p is Holm-corrected."
        )
        header = ["kind", "name", "skill lost", "p", "verdict"]
        text = TextTable(caption, header, label_count=2, is_simulated=is_simulated(variant.table))
        table.texts.append(text)
        for kind, features in features_by_kind.items():
            for feature in features[:limit]:
                name = _format_feature_name(feature, features, display_names)
                skill_lost = formatting.format_with_margin(feature.interval, "skill")
                text.add_row([kind, name, skill_lost, formatting.format_p_value(feature.adjusted_p), feature.verdict])
            if len(features) > limit:
                text.add_row([kind, f"({len(features) - limit:,} more)", "", "", ""])
    return table


def build_importance_charts(variant: VariantResult) -> dict[str, list[Picture]]:
    """Draw the importances of `variant`, and return the charts by task, with the goals first."""
    pictures = defaultdict(list)
    display_names = variant.plan.display_names
    for task, features_by_kind in _rank_by_task(variant, ()).items():
        for subject, kinds in KINDS_BY_CHART.items():
            features = [feature for kind in kinds for feature in features_by_kind.get(kind, [])[:MAX_FEATURES_PER_GOAL]]
            if len(features) < 2:
                continue
            points = []
            for feature in features:
                label = _format_feature_name(feature, features, display_names)
                if feature.importance.kind == "task":
                    label += " (task)"
                points.append(Point(label, feature.interval.value, feature.interval.low, feature.interval.high))
            colors = [COLORS[0] if feature.verdict == SIGNIFICANT else FRAME_COLOR for feature in features]
            title = f"{display_names.get(task, task)}: {subject}"
            chart = draw_ranked_chart(title, "skill lost", points, colors, is_simulated(variant.table))
            pictures[task].append(Picture(f"importance-{task}-{kinds[0]}s", chart))
    return pictures


def _rank_by_task(variant: VariantResult, tasks: Sequence[str]) -> dict[str, dict[str, list[TestedImportance]]]:
    ranked = rank_importance(variant.importance)
    return {task: ranked[task] for task in tasks or [*variant.plan.goals, *variant.tasks] if task in ranked}


def _format_feature_name(
    feature: TestedImportance, peers: Sequence[TestedImportance], display_names: Mapping[str, str]
) -> str:
    """Return the label of `feature`. A word names its column if some of its `peers` come from another."""
    importance = feature.importance
    if not importance.word:
        return display_names.get(importance.name, importance.name)
    label = f'"{importance.word}"'
    if any(peer.importance.name != importance.name for peer in peers):
        label += f" in {importance.name}"
    if importance.toward:
        label += f" (toward {importance.toward})"
    return label


def _make_record(variant: VariantResult, feature: TestedImportance) -> Record:
    importance = feature.importance
    return make_variant_record(
        variant,
        task=importance.task,
        kind=importance.kind,
        name=importance.name,
        word=importance.word,
        toward=importance.toward,
        rows=importance.rows,
        **get_interval_fields(feature.interval),
        p=feature.interval.p,
        p_holm=feature.adjusted_p,
        verdict=feature.verdict,
    )
