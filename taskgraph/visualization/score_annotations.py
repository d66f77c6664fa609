"""The scores that a run's report saved for its graph. Reading them needs neither torch nor pandas."""

import json
from pathlib import Path

from pydantic import BaseModel

from taskgraph.storage.run_record import make_corruption_error

METRICS_FILE = "metrics.json"


class ScoreAnnotations(BaseModel):
    """Each task's lines of scores, and the loss that it was trained with."""

    notes: dict[str, list[str]]
    losses: dict[str, str]


def read_score_annotations(run_directory: Path, variant: str) -> ScoreAnnotations:
    """Read the annotations of `variant` from the metrics.json in `run_directory`."""
    path = run_directory / METRICS_FILE
    try:
        return ScoreAnnotations.model_validate(json.loads(path.read_bytes())["variants"][variant]["drawing"])
    except FileNotFoundError, ValueError, KeyError, TypeError, RecursionError:
        raise make_corruption_error(path) from None
