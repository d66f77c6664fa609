"""The name, title, direction and range of each metric. The scorer classes compute them by these names."""

from typing import NamedTuple

import numpy as np

MAX_RANKED_CLASSES = 20  # with more classes there is no macro AUROC, since each class needs a sort of all the rows


class Metric(NamedTuple):
    """How a metric is displayed and compared."""

    title: str
    sign: int  # +1 if higher is better, and -1 if lower is better
    is_percentage: bool = False
    limits: tuple[float, float] = (0, np.inf)


METRICS = {
    "auroc": Metric("AUROC", 1, limits=(0, 1)),
    "auprc": Metric("AUPRC", 1, limits=(0, 1)),
    "brier": Metric("Brier", -1),
    "sensitivity": Metric("sensitivity", 1, True, (0, 1)),
    "specificity": Metric("specificity", 1, True, (0, 1)),
    "ppv": Metric("PPV", 1, True, (0, 1)),
    "npv": Metric("NPV", 1, True, (0, 1)),
    "positive_f1": Metric("F1", 1, True, (0, 1)),
    "accuracy": Metric("accuracy", 1, True, (0, 1)),
    "precision": Metric("macro precision", 1, True, (0, 1)),
    "recall": Metric("macro recall", 1, True, (0, 1)),
    "f1": Metric("macro F1", 1, True, (0, 1)),
    "weighted_f1": Metric("weighted F1", 1, True, (0, 1)),
    "kappa": Metric("quadratic kappa", 1, limits=(-1, 1)),
    "uas": Metric("UAS", 1, True, (0, 1)),
    "las": Metric("LAS", 1, True, (0, 1)),
    "span_f1": Metric("span F1", 1, True, (0, 1)),
    "span_precision": Metric("span precision", 1, True, (0, 1)),
    "span_recall": Metric("span recall", 1, True, (0, 1)),
    "log_loss": Metric("log-loss", -1),
    "error_rate": Metric("error rate", -1, True, (0, 1)),
    "false_negative_rate": Metric("false-negative rate", -1, True, (0, 1)),
    "false_positive_rate": Metric("false-positive rate", -1, True, (0, 1)),
    "mae": Metric("MAE", -1),
    "rmse": Metric("RMSE", -1),
    "r2": Metric("R²", 1, limits=(-np.inf, 1)),
    "r": Metric("r", 1, limits=(-1, 1)),
    "spearman": Metric("Spearman", 1, limits=(-1, 1)),
    "ccc": Metric("CCC", 1, limits=(-1, 1)),
    "coverage": Metric("coverage", 1, True, (0, 1)),
    "width": Metric("width", -1),
    "skill": Metric("skill", 1, limits=(-np.inf, 1)),
}
LABEL_UNIT_METRICS = ("mae", "rmse", "width")  # measured in the units of the label


def list_applicable_metrics(class_count: int, has_positive_class: bool, is_ordered: bool) -> list[str]:
    """Return the metrics that apply to a label with `class_count` classes (0 for regression), the main ones first."""
    if not class_count:
        return ["mae", "rmse", "r2", "r", "spearman", "ccc"]
    metrics = []
    if has_positive_class or class_count <= MAX_RANKED_CLASSES:
        metrics += ["auroc", "auprc"]
    metrics.append("brier")
    if has_positive_class:
        metrics += ["sensitivity", "specificity", "ppv", "npv", "positive_f1"]
    metrics += ["accuracy", "precision", "recall", "f1", "weighted_f1"]
    if is_ordered or class_count == 2:
        metrics.append("kappa")
    return [*metrics, "log_loss"]
