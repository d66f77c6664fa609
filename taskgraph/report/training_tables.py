"""The tables of training and model selection: sweeps, choices, constraints and validation losses."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from taskgraph.evaluation.choices import CandidateResult
from taskgraph.evaluation.families import is_simulated
from taskgraph.evaluation.findings import Findings
from taskgraph.evaluation.intervals import Interval
from taskgraph.evaluation.sweeps import SweepResult, compute_validation_loss, format_sweep_setting
from taskgraph.report import formatting
from taskgraph.report.table_formats import Record, ResultTable, TextTable
from taskgraph.report.table_records import get_interval_fields, make_variant_record
from taskgraph.storage.results import VariantResult


def build_sweep_table(findings: Findings) -> ResultTable:
    """Tabulate the settings of the sweeps in `findings`, with a text for each sweep."""
    table = ResultTable()
    for sweep in findings.sweeps:
        records, text = _tabulate_sweep(findings, sweep)
        table.records += records
        table.texts.append(text)
    return table


def _tabulate_sweep(findings: Findings, sweep: SweepResult) -> tuple[list[Record], TextTable]:
    """Return a row for each setting of `sweep` and, if it was tested, one for its selection procedure."""
    metric = findings.get_sweep_metric(sweep)
    recommended = findings.get_recommended_variant(sweep)
    is_tested = bool(findings.get_sweep_variants(sweep))
    simulated = is_simulated(sweep.variants[0].table)
    plans = list(sweep.plans)
    caption = f"The sweep {sweep.name}"
    header = ["setting", f"test {formatting.format_heading(metric)}"] if is_tested else ["setting"]
    if sweep.choice:
        caption += ", and how many seeds and folds chose each setting"
        header += ["validation loss", "chosen"]
        if is_tested:
            plans.append(sweep.choice.procedure.plan)

    records = []
    text = TextTable(caption, header, label_count=1)
    for plan in plans:
        result = findings.results.variants.get(plan.name)
        scored = findings.scored_variants.get(plan.name)
        interval = scored.get_scores(scored.goals)[metric].interval if scored else Interval(math.nan)
        validation_loss = math.nan
        selection_count = None
        if sweep.choice and result:
            validation_loss = compute_validation_loss(result)
            selection_count = sweep.choice.selection_counts[plan.name]
        failure = findings.results.failed.get(plan.name, "")
        setting = format_sweep_setting(plan)
        records.append(
            {
                "variant": plan.name,
                "simulated": simulated,
                "sweep": sweep.name,
                "setting": setting,
                "metric": metric,
                **get_interval_fields(interval),
                "validation_loss": validation_loss,
                "chosen": selection_count,
                "recommended": recommended is not None and result is recommended,
                "failed": failure,
            }
        )
        label = setting or "as chosen on validation"
        cells = [f"{label} (failed)" if failure else label]
        if is_tested:
            cells.append(formatting.format_with_margin(interval, metric))
        if sweep.choice:
            cells.append(formatting.format_number(validation_loss, "rmse"))
            cells.append(formatting.BLANK if selection_count is None else str(selection_count))
        text.add_row(cells, simulated)
    return records, text


def build_choice_table(findings: Findings) -> ResultTable:
    """Tabulate the candidates of `choose` in `findings`, with a text for each variant."""
    table = ResultTable()
    for name, candidates in findings.candidates.items():
        variant = findings.results.variants[name]
        table.records += [
            make_variant_record(
                variant,
                seed=candidate.seed,
                fold=candidate.fold,
                setting=candidate.setting,
                chosen=candidate.is_chosen,
                members=candidate.member_count,
                validation_loss=candidate.validation_loss,
                over_chosen=candidate.relative_loss,
            )
            for candidate in candidates
        ]
        table.texts.append(_format_candidates(variant, findings.get_display_name(name), candidates))
    return table


def _format_candidates(variant: VariantResult, display_name: str, candidates: Sequence[CandidateResult]) -> TextTable:
    """Summarize the `candidates` of `variant` by setting, in ascending order of mean relative loss."""
    results_by_setting = defaultdict(list)
    for candidate in candidates:
        results_by_setting[candidate.setting].append(candidate)
    excess_losses = {
        setting: float(np.mean([result.relative_loss for result in results])) - 1
        for setting, results in results_by_setting.items()
    }
    member_count = len({model.member for model in variant.models})
    caption = f"What the folds of {display_name} chose, and each candidate's validation loss against the chosen one's"
    header = ["candidate", "chosen in fold", "loss"]
    if member_count > 1:
        header.append("stopped early")
    text = TextTable(caption, header, label_count=2)
    for setting, excess_loss in sorted(excess_losses.items(), key=lambda item: item[1]):
        results = results_by_setting[setting]
        selection_counts = Counter(result.fold for result in results if result.is_chosen)
        folds = [
            f"{fold} (×{count})" if variant.plan.train.seeds > 1 else fold for fold, count in selection_counts.items()
        ]
        loss_cell = f"{excess_loss:+,.1%}" if math.isfinite(excess_loss) else "diverged"
        cells = [setting, ", ".join(folds) or formatting.BLANK, loss_cell]
        if member_count > 1:
            stopped_count = sum(result.member_count < member_count for result in results)
            cells.append(f"{stopped_count}/{len(results)}")
        text.add_row(cells, is_simulated(variant.table))
    return text


def build_constraint_table(findings: Findings) -> ResultTable:
    """Tabulate the outcome of each constraint in `findings`."""
    header = ["variant", "task", "ε", "bound", "final loss", "accepted", "held in"]
    text = TextTable("Constraints: means over the models, and the fraction of steps accepted", header, label_count=2)
    table = ResultTable(texts=[text])
    for name, variant in findings.results.variants.items():
        for gate in findings.constraints[name]:
            record = make_variant_record(
                variant,
                task=gate.task,
                epsilon=gate.epsilon,
                reference=gate.reference,
                pretrained=gate.initial_loss,
                bound=gate.bound,
                loss=gate.final_loss,
                accepted=gate.acceptance_rate,
                held=gate.satisfied_count,
                models=gate.model_count,
            )
            table.records.append(record)
            cells = [
                name,
                gate.task,
                f"{gate.epsilon:g}",
                formatting.format_number(gate.bound),
                formatting.format_number(gate.final_loss),
                formatting.format_percentage(gate.acceptance_rate),
                f"{gate.satisfied_count}/{gate.model_count}",
            ]
            text.add_row(cells, is_simulated(variant.table))
    return table


def build_validation_table(findings: Findings) -> ResultTable:
    """Tabulate the validation losses of the variants in `findings` that have no test rows, and so no other score."""
    caption = "Validation loss. These rows chose the epoch to keep, so new rows will score worse."
    text = TextTable(caption, ["variant", "goal", "loss", "mean"], label_count=3, is_main=True)
    table = ResultTable(texts=[text])
    for name, variant in findings.results.variants.items():
        if len(variant.rows):
            continue
        for goal in variant.plan.goals:
            loss_name = "log-loss" if variant.tasks[goal].classes else "squared error"
            mean_loss = sum(model.validation[goal] for model in variant.models) / len(variant.models)
            table.records.append(make_variant_record(variant, goal=goal, loss=loss_name, value=mean_loss))
            cells = [name, goal, loss_name, formatting.format_number(mean_loss, "rmse")]
            text.add_row(cells, is_simulated(variant.table))
    return table
