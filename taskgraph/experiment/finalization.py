"""The steps after training: fitting bounds, shrinkage, thresholds and intervals, then predicting the test rows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product

import numpy as np

from taskgraph.data.calibration_size import needs_calibration_replica
from taskgraph.data.randomness import create_rng
from taskgraph.data.replica import CalibrationReplica, Replica
from taskgraph.experiment.calibration import fit_bounds, fit_decision_rule
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.shrinkage import ValidationPredictions, fit_shrinkage
from taskgraph.metrics import compute_row_losses
from taskgraph.models.heads import shrink_predictions
from taskgraph.models.predictor import Predictions, Scenario
from taskgraph.models.trained_model import Member
from taskgraph.storage.results import ALL_KNOWN, ModelRecord, PhaseRecord
from taskgraph.training.trainer import Trainer

type LabelValues = dict[str, np.ndarray]  # by task, the (row, column) labels of the whole table


def finalize_replicas(
    variant: CompiledVariant, replicas: Sequence[Replica], trainer: Trainer
) -> list[tuple[ModelRecord, Member]]:
    """Return the record and the finished model of each of `replicas`, which `trainer` has trained for `variant`.

    The members of one seed and fold must be adjacent in `replicas`.
    """
    data = variant.data
    members = variant.build_members(replicas, trainer)
    label_values = []
    for replica, member in zip(replicas, members, strict=True):
        for task in data.labels:
            bounds = fit_bounds(data, task, replica)
            if np.isfinite(bounds).any():
                member.labels[task]["bounds"] = bounds
        label_values.append(
            {
                task: label.get_fold_values(replica.fold.training, replica.dataset.groups)
                for task, label in data.labels.items()
            }
        )

    validation_predictions = variant.predict_validation_rows(replicas, trainer, members)
    for goal in variant.shrinkable_goals:
        for pool in _iter_member_pools(goal, replicas, label_values, validation_predictions):
            states = fit_shrinkage(list(pool.values()), data.get_supervision(data.plan.tasks[goal]))
            for index, state in zip(pool, states, strict=True):
                members[index].labels[goal] |= state
                predictions = validation_predictions[index]
                predictions[goal] = shrink_predictions(predictions[goal], state["baseline"], state["kept"])

    calibration_predictions = _predict_for_calibration(variant, replicas, members, validation_predictions, trainer)
    for task in variant.calibrated_tasks:
        for pool in _iter_member_pools(task, replicas, label_values, calibration_predictions):
            state = fit_decision_rule(list(pool.values()), data, task)
            for index in pool:
                members[index].labels[task] |= state

    test_predictions = _predict_test_rows(variant, replicas, members, label_values, trainer)
    models = []
    for index, (replica, member) in enumerate(zip(replicas, members, strict=True)):
        losses = _compute_validation_losses(variant, replica, label_values[index], validation_predictions[index])
        scenario_predictions = {key: by_replica[index] for key, by_replica in test_predictions.items()}
        models.append((_build_record(variant, replica, member, trainer, losses, scenario_predictions), member))
    return models


def _iter_member_pools(
    task: str, replicas: Sequence[Replica], label_values: Sequence[LabelValues], predictions: Sequence[Predictions]
) -> Iterator[dict[int, ValidationPredictions]]:
    """For each seed and fold, yield its members' validation labels and `predictions` of `task`, by replica index."""
    for _, group in groupby(enumerate(replicas), lambda item: (item[1].id.fold, item[1].id.seed)):
        yield {
            index: ValidationPredictions(
                replica, label_values[index][task][replica.validation], predictions[index][task]
            )
            for index, replica in group
        }


def _predict_for_calibration(
    variant: CompiledVariant,
    replicas: Sequence[Replica],
    members: Sequence[Member],
    validation_predictions: Sequence[Predictions],
    trainer: Trainer,
) -> list[Predictions]:
    """Return each replica's predictions on its validation rows, for fitting thresholds and intervals.

    `validation_predictions` are those of `members`, whose epochs and blend weights were selected on the same rows.
    Where these rows are few, the errors are too small, so a `CalibrationReplica` is trained and predicts them instead.
    """
    data = variant.data
    predictions = [dict(by_task) for by_task in validation_predictions]
    substitutes = {}
    tasks = {}
    for index, replica in enumerate(replicas):
        tasks[index] = [
            name
            for name in variant.calibrated_tasks
            if needs_calibration_replica(data.plan.tasks[name], data.labels[name], replica)
        ]
        if tasks[index]:
            masks = [replica.get_targets(data.get_supervision(task)).is_present for task in data.plan.tasks.values()]
            substitute = CalibrationReplica(replica, masks)
            if all(map(substitute.has_rows_on_both_sides, masks)):
                substitutes[index] = substitute
    if not substitutes:
        return predictions

    calibration_replicas = list(substitutes.values())
    trainer.train(product(variant.phases, calibration_replicas), work_fraction=0)
    calibration_members = variant.build_members(calibration_replicas, trainer)
    for index, member in zip(substitutes, calibration_members, strict=True):
        for task, state in member.labels.items():  # it is clipped and shrunk as its parent is
            member.labels[task] = members[index].labels[task] | state
    rows = [replicas[index].validation for index in substitutes]
    predictor = variant.build_predictor(calibration_replicas, trainer, calibration_members, rows)
    for index, by_task in zip(substitutes, predictor.predict(variant.calibrated_tasks, [Scenario()])[0], strict=True):
        for task in tasks[index]:
            predictions[index][task] = by_task[task]
            if data.labels[task].classes:
                rng = create_rng(*replicas[index].seed_key, "ties")
                predictions[index][task] = _match_quantiles(by_task[task], validation_predictions[index][task], rng)
    return predictions


def _match_quantiles(scores: np.ndarray, reference: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the values of `reference`, reordered along the rows to have the ranks of `scores`, with random ties.

    Two models can be unequally confident, so a threshold transfers between them as a rank and not as a probability.
    """
    ranks = np.lexsort([rng.random(scores.shape), scores], axis=0).argsort(0)
    return np.take_along_axis(np.sort(reference, 0), ranks, 0)


def _predict_test_rows(
    variant: CompiledVariant,
    replicas: Sequence[Replica],
    members: Sequence[Member],
    label_values: Sequence[LabelValues],
    trainer: Trainer,
) -> dict[tuple[str, str], list[Predictions]]:
    """Predict each replica's test rows, plainly and under each intervention, keyed as in `ModelRecord.predictions`."""
    goals = variant.data.plan.goals
    labels = variant.data.labels
    predictor = variant.build_predictor(replicas, trainer, members, [replica.fold.test for replica in replicas])
    intermediate_tasks = predictor.architecture.list_intermediate_tasks(goals)
    scenarios = {("known", task): Scenario(known=[task]) for task in intermediate_tasks}
    if len(intermediate_tasks) > 1:
        scenarios["known", ALL_KNOWN] = Scenario(known=intermediate_tasks)
    scenarios |= {("hard", task): Scenario(hard=[task]) for task in intermediate_tasks if labels[task].classes}
    predictions = dict(zip(scenarios, predictor.predict(goals, list(scenarios.values()), label_values), strict=True))
    predictions["", ""] = predictor.predict(labels, [Scenario()])[0]
    for name in "threshold", "interval":
        predictions[name, ""] = [
            {
                task: state[name][None].repeat(len(replica.fold.test), 0)
                for task, state in member.labels.items()
                if name in state
            }
            for replica, member in zip(replicas, members, strict=True)
        ]
    return predictions


def _compute_validation_losses(
    variant: CompiledVariant, replica: Replica, label_values: LabelValues, predictions: Predictions
) -> dict[str, float]:
    """Return each goal's loss on the validation rows of `replica`.

    All their labels are used, so that variants that differ in `labelled` are comparable.
    """
    rows = replica.validation
    losses = {}
    for goal in variant.data.plan.goals:
        label = variant.data.labels[goal]
        row_losses = compute_row_losses(label_values[goal][rows], predictions[goal], label.get_weights(rows))
        losses[goal] = float(row_losses[label.is_present[rows]].sum())
    return losses


def _build_record(
    variant: CompiledVariant,
    replica: Replica,
    member: Member,
    trainer: Trainer,
    validation_losses: dict[str, float],
    test_predictions: Mapping[tuple[str, str], Predictions],
) -> ModelRecord:
    results = [(stage, trainer.results[phase.key, replica]) for stage, phase in variant.training.phases]
    failures = (trainer.results[phase.key, replica].failure for phase in variant.phases)
    return ModelRecord(
        fold=replica.fold.name,
        seed=replica.id.seed,
        member=replica.id.member,
        phases=[PhaseRecord(stage, result.best_epoch, result.curves) for stage, result in results],
        gates={task: gate for _, result in results for task, gate in result.gates.items()},
        validation=validation_losses,
        failure=next(filter(None, failures), ""),
        predictions=dict(test_predictions),
        shrinkage_factors={goal: float(member.labels[goal]["kept"][0]) for goal in variant.shrinkable_goals},
        thresholds={task: state["threshold"] for task, state in member.labels.items() if "threshold" in state},
    )
