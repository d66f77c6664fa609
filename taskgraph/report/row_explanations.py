"""Display tables for the explanations of single rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from taskgraph.report import formatting
from taskgraph.report.charts import truncate_text
from taskgraph.report.table_formats import TextTable

MAX_LISTED_FEATURES = 8  # of columns, and of words

type Effect = Mapping[str, Any]  # a row of the table that `Run.explain` returns


def format_row_explanations(effects: Sequence[Effect]) -> Iterator[TextTable]:
    """Yield up to three tables for each prediction in `effects`: of its columns, its words and its interventions."""
    for _, group in groupby(effects, lambda effect: (effect["id"], effect["task"], effect["prediction"])):
        row_effects = list(group)
        decimals = _choose_decimals(row_effects)
        for format_table in _format_column_effects, _format_word_effects, _format_interventions:
            text = format_table(row_effects, decimals)
            if text.rows:
                yield text


def _choose_decimals(effects: Sequence[Effect]) -> int:
    """Return 3 for a probability, or else enough decimals for three digits of the largest of `effects`."""
    largest = max(abs(effect["effect"]) for effect in effects)
    if effects[0]["class"] or not largest:
        return 3
    return max(0, 2 - math.floor(math.log10(largest)))


def _format_value(value: float, decimals: int) -> str:
    return f"{value:z,.{decimals}f}"


def _format_change(change: float, decimals: int) -> str:
    return f"{change:+z,.{decimals}f}"


def _format_column_effects(effects: Sequence[Effect], decimals: int) -> TextTable:
    first = effects[0]
    subject = f"the probability of {first['task']} = {first['class']}" if first["class"] else first["task"]
    caption = (
        f"Row {first['id']}: {subject} is {_format_value(first['prediction'], decimals)}, "
        f"against {_format_value(first['typical_prediction'], decimals)} for a typical row"
    )
    text = TextTable(caption, ["column", "value", "typical", "effect"], label_count=3)
    column_effects = [effect for effect in effects if effect["kind"] in ("column", "input")]
    for effect in column_effects[:MAX_LISTED_FEATURES]:
        value = effect["value"] or ("(blank)" if effect["kind"] == "column" else "(the whole input)")
        change = _format_change(effect["effect"], decimals)
        text.add_row([effect["name"], truncate_text(value), truncate_text(effect["typical_value"]), change])
    remaining = [effect["effect"] for effect in column_effects[MAX_LISTED_FEATURES:]]
    if remaining:
        label = f"({formatting.format_count(len(remaining), 'other')})"
        text.add_row([label, "", "", _format_change(sum(remaining), decimals)])
    return text


def _format_word_effects(effects: Sequence[Effect], decimals: int) -> TextTable:
    text = TextTable("The words that count most", ["column", "word", "without it", "effect"], label_count=2)
    word_effects = [effect for effect in effects if effect["kind"] == "word"]
    for effect in word_effects[:MAX_LISTED_FEATURES]:
        without_word = _format_value(effect["prediction"] - effect["effect"], decimals)
        change = _format_change(effect["effect"], decimals)
        text.add_row([effect["name"], truncate_text(effect["value"]), without_word, change])
    return text


def _format_interventions(effects: Sequence[Effect], decimals: int) -> TextTable:
    text = TextTable("If an intermediate task were corrected", ["task", "to", "prediction", "change"], label_count=2)
    for effect in effects:
        if effect["kind"] not in ("label", "if"):
            continue
        value = truncate_text(effect["value"])
        if effect["kind"] == "label":
            value += " (its label in the table)"
        prediction = _format_value(effect["prediction"] + effect["effect"], decimals)
        text.add_row([effect["name"], value, prediction, _format_change(effect["effect"], decimals)])
    return text
