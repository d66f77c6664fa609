"""scikit-learn estimators that train a spec."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from taskgraph.api.graphs import TaskGraph, load, loads
from taskgraph.api.saved_run import Model
from taskgraph.diagnostics import format_list, make_error
from taskgraph.graph.plan import BASE_VARIANT, Plan, Task, list_unit_columns, normalize_name
from taskgraph.tables.categories import CategoryLookup

# The columns that hold `groups` and `sample_weight` if the spec names none.
GROUP_COLUMN = "(group)"
WEIGHT_COLUMN = "(weight)"
# A column identifies rows if most values have over three decimals, and this fraction of the values is distinct.
MIN_DISTINCT_FRACTION = 0.9


class _BaseTaskGraphEstimator(BaseEstimator):
    """The logic that the classifier and the regressor share."""

    def __init__(
        self,
        spec: str | Path | TaskGraph,
        settings: Mapping[str, object] | None = None,
        variant: str = BASE_VARIANT,
        jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.spec = spec
        self.settings = settings
        self.variant = variant
        self.jobs = jobs
        self.device = device

    @override
    def set_params(self, **params: Any) -> Self:
        """Set `params`. One such as `train__epochs` goes into `settings`, so that a grid can search any option."""
        super().set_params(**{name: value for name, value in params.items() if "__" not in name})
        if options := {name.replace("__", "."): value for name, value in params.items() if "__" in name}:
            self.settings = {**(self.settings or {}), **options}
        return self

    def fit(
        self, X: Any, y: Any, groups: Any = None, labels: pd.DataFrame | None = None, sample_weight: Any = None
    ) -> Self:
        """Train the spec on all rows of `X`, with `y` as the goal's label.

        Rows with equal `groups` stay together in the validation split. `labels` has further columns for `X`, row by
        row, which the earlier steps of a pipeline must not transform. `sample_weight` replaces the spec's `weights`.
        """
        frame = self._to_frame(X, is_fitting=True)
        graph = self._load_graph()
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        y = column_or_1d(y, warn=True)
        check_consistent_length(frame, y, groups, labels)
        plan = graph.plan(self.variant)
        goal = _get_single_goal(plan)
        options = plan.data.options
        self.goal_ = goal.name

        extra_columns: dict[str, Any] = {}
        if labels is not None:
            extra_columns = {str(name): column.to_numpy() for name, column in labels.items()}
        extra_columns[goal.label], settings = self._encode_target(goal, y)
        settings["data.split"] = "none"
        if "label_proxies" not in options.model_fields_set:
            settings["data.label_proxies"] = "keep"  # in scikit-learn, the caller decides what X holds
        if groups is not None:
            extra_columns[options.group or GROUP_COLUMN] = np.asarray(groups)
            if not options.group:
                settings["data.group"] = json.dumps(GROUP_COLUMN)
        frame = _assign_columns(frame, extra_columns)

        weights = _check_sample_weight(sample_weight, len(frame))
        if not (options.pool or list_unit_columns(plan) or (options.weights and sample_weight is None)):
            frame, weights = _merge_duplicate_rows(frame, weights)
        if np.ptp(weights) or (options.weights and sample_weight is not None):
            frame = _assign_columns(frame, {options.weights or WEIGHT_COLUMN: weights})
            if not options.weights:
                settings["data.weights"] = json.dumps(WEIGHT_COLUMN)
        if options.id and not plan.data.joins and not options.pool:  # resampling repeats ids
            frame = _assign_columns(frame, {options.id: np.arange(len(frame))})

        with tempfile.TemporaryDirectory() as run_directory:
            run = graph.set(settings).run(
                frame, variants=plan.name, out=run_directory, jobs=self.jobs, device=self.device, quiet=True
            )
            ensemble = run.model(plan.name).ensemble
        self.model_ = Model(replace(ensemble, directory=graph.folder, copied_files={}))
        return self

    def predict_tasks(self, X: Any) -> pd.DataFrame:
        """Predict every task for the rows of `X`, with the columns that `taskgraph predict` writes."""
        check_is_fitted(self)
        return self.model_.predict(self._to_frame(X, is_fitting=False), accept="*").drop(columns="id")

    def _to_frame(self, X: Any, is_fitting: bool) -> pd.DataFrame:
        """Convert `X` to a DataFrame. An array's columns are named x0, x1 and so on.

        A DataFrame's columns are validated only if `is_fitting`, since new rows lack the label columns.
        """
        if isinstance(X, pd.DataFrame):
            return validate_data(self, X, skip_check_array=True) if is_fitting else X
        if isinstance(X, list) and np.asarray(X).dtype.kind == "U":
            X = np.asarray(X, object)  # otherwise its numbers and missing values would become text
        X = validate_data(
            self,
            X,
            reset=is_fitting,
            ensure_min_samples=2 if is_fitting else 1,
            dtype=None,
            ensure_all_finite=False,
            accept_sparse="csr",
        )
        column_names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(X.shape[1])])
        return pd.DataFrame(X.toarray() if sparse.issparse(X) else X, columns=column_names)

    def _encode_target(self, goal: Task, y: np.ndarray) -> tuple[np.ndarray, dict[str, object]]:
        """Return `y` as the label column of `goal`, and the settings that the column needs."""
        raise NotImplementedError

    def _load_graph(self) -> TaskGraph:
        settings = self.settings or {}
        if isinstance(self.spec, TaskGraph):
            return self.spec.set(settings)
        if isinstance(self.spec, str) and "<-" in self.spec:
            return loads(self.spec, settings)
        return load(self.spec, settings)

    def _predict_goal_probabilities(self, X: Any) -> tuple[tuple[str, ...], np.ndarray]:
        """Return the goal's classes, and their probabilities for `X` as (row, class)."""
        predictions = self.predict_tasks(X)
        classes = self.model_.ensemble.architecture.outputs[self.goal_].classes
        return classes, predictions[[f"{self.goal_}:{name}" for name in classes]].to_numpy(float)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.categorical = True
        tags.input_tags.sparse = True
        return tags


class TaskGraphClassifier(ClassifierMixin, _BaseTaskGraphEstimator):
    """A classifier that trains one `variant` of `spec`, which is a spec's text, a path or a `TaskGraph`.

    `y` is the label of the spec's one goal, and other tasks' labels are columns of `X`. A parameter such as
    `train__epochs` or `arousal__epsilon` goes into `settings`. `jobs` and `device` are those of `TaskGraph.run`.
    """

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the goal's probabilities for `X` as (row, class), in the order of `classes_`."""
        classes, probabilities = self._predict_goal_probabilities(X)
        lookup = CategoryLookup(classes)
        probabilities = probabilities[:, np.array([lookup.find(str(value)) for value in self.classes_])]
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the goal's predicted class for each row of `X`."""
        check_is_fitted(self)
        lookup = CategoryLookup(list(map(str, self.classes_)))
        return self.classes_[np.array([lookup.find(name) for name in self.predict_tasks(X)[self.goal_]])]

    @override
    def _encode_target(self, goal: Task, y: np.ndarray) -> tuple[np.ndarray, dict[str, object]]:
        is_labeled = ~pd.isna(y)
        assert_all_finite(y[is_labeled], input_name="y")
        check_classification_targets(y[is_labeled].tolist())
        self.classes_ = np.unique(y[is_labeled])
        if len(self.classes_) < 2:
            raise ValueError(f"a classifier needs two classes or more, and y has {len(self.classes_)} class")
        column = y.astype(str).astype(object)
        column[~is_labeled] = None
        if isinstance(goal.options.classes, tuple):
            return column, {}
        return column, {f"task.{goal.name}.classes": list(map(str, self.classes_))}


class TaskGraphRegressor(RegressorMixin, _BaseTaskGraphEstimator):
    """A regressor that trains one `variant` of `spec`. Its parameters are those of `TaskGraphClassifier`."""

    def predict(self, X: Any) -> np.ndarray:
        """Return the goal's predicted value for each row of `X`."""
        check_is_fitted(self)
        if not self.model_.ensemble.architecture.outputs[self.goal_].classes:
            return self.predict_tasks(X)[self.goal_].to_numpy()
        classes, probabilities = self._predict_goal_probabilities(X)  # y had two values, or the loss needs classes
        return probabilities @ np.array(classes, float)

    @override
    def _encode_target(self, goal: Task, y: np.ndarray) -> tuple[np.ndarray, dict[str, object]]:
        return y.astype(float), {f"task.{goal.name}.classes": "none"} if goal.options.classes else {}


def _get_single_goal(plan: Plan) -> Task:
    """Return the goal of `plan`, or raise `SpecError` if it has several goals or label columns."""
    goal = plan.tasks[plan.goals[0]]
    if len(plan.goals) > 1 or "*" in goal.label:
        hint = "name the one task that y is for: train { goal = name }"
        raise make_error(f"an estimator predicts one column, and the goals are {format_list(plan.goals)}", hint=hint)
    return goal


def _assign_columns(frame: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return `frame` with `columns` appended, without its own columns of those names in any letter case."""
    replaced_names = set(map(normalize_name, columns))
    remaining = frame.loc[:, [normalize_name(str(name)) not in replaced_names for name in frame]]
    return pd.concat([remaining, pd.DataFrame(columns, frame.index)], axis=1)


def _check_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return `sample_weight` as `row_count` non-negative floats, or ones if it is None."""
    if sample_weight is None:
        return np.ones(row_count)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight has the shape {weights.shape}, and X has {row_count:,} rows")
    if (weights < 0).any() or not weights.any():
        raise ValueError("no sample_weight may be negative, and the weights cannot all be zero")
    return weights


def _merge_duplicate_rows(frame: pd.DataFrame, weights: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Merge the equal rows of `frame` and sum their `weights`, and drop rows of weight 0.

    A weight of 3 and three copies then give the same model, as scikit-learn expects. Rows are merged only if a precise
    measurement identifies them. Otherwise they are equal by chance, and merging would keep all rows of one kind out of
    training whenever that kind is held out for validation.
    """
    frame = frame[weights > 0]
    weights = weights[weights > 0]
    hashes = pd.util.hash_pandas_object(frame, index=False, categorize=False).to_numpy()
    _, first_indices, codes = np.unique(hashes, return_index=True, return_inverse=True)
    total_weights = np.bincount(codes, weights)
    numbers = frame.select_dtypes(np.floating).iloc[first_indices]
    is_precise = (numbers.round(3) != numbers).mean() > 0.5
    is_distinct = numbers.nunique() > MIN_DISTINCT_FRACTION * len(first_indices)
    if (is_precise & is_distinct).any() and (total_weights != 1).any():
        return frame.iloc[first_indices], total_weights
    return frame, weights
