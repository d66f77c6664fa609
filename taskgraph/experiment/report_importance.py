"""The importance in a run's report, on a budget that is a small fraction of the training time."""

from collections.abc import Callable
from functools import partial

from taskgraph.data.replica import ReplicaId
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.encoder_memory import tunes_encoder
from taskgraph.experiment.workers import map_in_forks
from taskgraph.explain.permutation_importance import ImportanceBudget, measure_importance
from taskgraph.explain.row_sample import RowSample, merge_readers
from taskgraph.explain.word_removal import list_text_columns
from taskgraph.features.blocks import BlockLayouts
from taskgraph.features.sources.source_registry import counts_terms, reads_words
from taskgraph.inference.ensemble import Ensemble
from taskgraph.models.trained_model import Member
from taskgraph.storage.model_files import collect_layouts
from taskgraph.storage.results import Importance, VariantResult

# The budget is as many row predictions as all the models had training rows, within these limits.
MIN_PREDICTION_COUNT = 10_000
MAX_PREDICTION_COUNT = 100_000
MIN_ROW_COUNT = 200  # test rows to use, even if that exceeds the budget
WORD_COUNT = 20  # words whose importance is measured
WORD_ROWS = 200  # the maximum number of test rows that one word is removed from


def measure_report_importance(
    variant: CompiledVariant,
    result: VariantResult,
    precision: str,
    read_member: Callable[[ReplicaId], Member],
    worker_count: int,
) -> list[Importance]:
    """Measure the permutation importance of `variant` on the test rows of `result`, with one member of each fold.

    A variant that fine-tunes an encoder is skipped, because on a GPU its training takes less time than this would.
    """
    if not len(result.rows) or tunes_encoder(variant):
        return []
    data = variant.data
    models = _load_fold_models(variant, result, precision, read_member)
    reader = merge_readers(list(models.values()))
    # Unless a text is only counted into terms, featurizing it again could take longer than the training did.
    word_layouts = [layout for layouts in reader.layouts.values() for layout in layouts if reads_words(layout)]
    slow_columns = {column for layout in word_layouts for column in layout.columns if not counts_terms(layout)}
    texts = {column: data.texts[column] for column in list_text_columns(reader.layouts) if column not in slow_columns}
    blocks = {key: data.blocks[key] for key in reader.layouts}
    sample = RowSample(reader, blocks, texts, len(data.dataset.groups), data.dataset.units)
    prediction_count = min(max(result.training_rows * len(result.models), MIN_PREDICTION_COUNT), MAX_PREDICTION_COUNT)
    budget = ImportanceBudget(prediction_count, MIN_ROW_COUNT, WORD_COUNT, WORD_ROWS, every_column=False)
    map_folds = partial(map_in_forks, worker_count=worker_count)
    return measure_importance(result, sample, models, budget, map_folds=map_folds)


def _load_fold_models(
    variant: CompiledVariant, result: VariantResult, precision: str, read_member: Callable[[ReplicaId], Member]
) -> dict[str, Ensemble]:
    """Return, by fold name, an ensemble of only the first member of the first seed."""
    plan = variant.data.plan
    models = {}
    layouts_by_candidate: dict[int, BlockLayouts] = {}
    for replica_id, record in zip(variant.replica_ids, result.models, strict=True):
        if replica_id.seed or replica_id.member:
            continue
        candidate = variant.alternatives[record.candidate]
        members = [read_member(replica_id)]
        if record.candidate not in layouts_by_candidate:
            layouts_by_candidate[record.candidate] = collect_layouts(candidate.data, candidate.architecture)
        layouts = layouts_by_candidate[record.candidate]
        architecture = candidate.architecture.with_task_best_nets(members)
        models[record.fold] = Ensemble(plan, architecture, layouts, members, [], plan.data.directory, precision)
    return models
