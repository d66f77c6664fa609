"""Specs whose options are each within a limit, but whose product is not."""

import pandas as pd
import pytest

import taskgraph
from taskgraph.diagnostics import LimitError
from taskgraph.graph import spec as spec_module

INPUT = 'input x = "x"\n'
TASK = INPUT + "task y <- x\n"


def join_numbers(count, prefix=""):
    return ", ".join(f"{prefix}{number}" for number in range(1, count + 1))


def format_choose(count):
    return f"task y {{ weight = choose({join_numbers(count)}) }}\n"


def format_sweep(count):
    return f"variant v {{ train {{ epochs = sweep({join_numbers(count)}) }} }}\n"


def format_doubling_columns(count):
    return "".join(f'column c{step + 1} = combine("c{step}", "c{step}")\n' for step in range(count))


MANY_TASKS = f"task {join_numbers(500, 't')} <- x"
MANY_CLASSES = f"{{ classes = [{join_numbers(1000)}] }}"
OVERSIZED_SPECS = {
    "choose and sweep": (TASK + format_choose(100) + format_sweep(999), "candidates than the limit of 2,000"),
    "shared option": (f"{INPUT}{MANY_TASKS} {MANY_CLASSES}", "limit of 200,000"),
    "default option": (f"{INPUT}{MANY_TASKS}\ndefaults task {MANY_CLASSES}", "limit of 200,000"),
    "nodes and choose": (TASK + f"{MANY_TASKS}\n" + format_choose(100) + format_sweep(5), "limit of 200,000"),
    "many chooses": (
        INPUT + "".join(f"task t{index} <- x {{ weight = choose(1, 2) }}\n" for index in range(40)),
        "more than 1,000,000,000 candidates",
    ),
}


@pytest.mark.parametrize("name", OVERSIZED_SPECS)
def test_refused_before_any_plan(name, monkeypatch):
    text, message = OVERSIZED_SPECS[name]
    monkeypatch.setattr(spec_module, "_build_plan", lambda *_: pytest.fail("a plan was built"))
    with pytest.raises(LimitError, match=message):
        taskgraph.loads(text)


@pytest.mark.parametrize(
    ("statements", "model_count"),
    [
        ("data { split = folds(1000) }\ntrain { seeds = 1000, members = 100 }", "100,000,000"),
        ("train { seeds = 1000 }\n" + format_choose(5), "125,000"),
        ('data { split = forward("day", 100) }\ntrain { seeds = 100 }\n' + format_sweep(3), "150,000"),
    ],
)
def test_model_count_is_limited(statements, model_count):
    with pytest.raises(LimitError, match=f"{model_count} models, over the limit of 100,000"):
        taskgraph.loads(TASK + statements)


def test_column_folds_are_counted():
    table = pd.DataFrame({"x": range(200), "y": [0.5, 1.7, 2.1, 0.3] * 50, "site": [*range(50)] * 4})
    graph = taskgraph.loads(TASK + 'data { split = folds("site"), group = none }\ntrain { seeds = 1000 }')
    with pytest.raises(LimitError, match="250,000 models"):
        graph.run(table, quiet=True)


@pytest.mark.parametrize(
    "statements",
    [
        format_doubling_columns(59),
        f'column c0 = recode("a", ["b", "{"c" * 5000}"])\n' + format_doubling_columns(3),
        f'column c0 = combine("a", "b", "c", separator = "{"-" * 30_000}")',
    ],
    ids=["doubling", "recode", "separator"],
)
def test_derived_text_is_limited(statements):
    with pytest.raises(LimitError, match="characters to each row, over the limit of 50,000"):
        taskgraph.loads(TASK + statements)


def test_specs_within_limits_load():
    columns = "".join(f'column k{index} = combine("a", "b{index}")\n' for index in range(1000))
    for statements in columns, "data { split = folds(1000) }\ntrain { seeds = 20 }":
        assert taskgraph.loads(TASK + statements).variants == ["base"]
