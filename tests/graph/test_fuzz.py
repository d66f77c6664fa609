"""Any text gives a plan or a `SpecError`, and completion and hover never raise at any offset in it."""

from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from taskgraph.diagnostics import Source, SpecError
from taskgraph.graph.plan_summary import diff_plans, group_lines
from taskgraph.graph.spec import build_spec
from taskgraph.graph.statements import OPTION_MODELS
from taskgraph.lsp.completion import get_hover_text, list_completions
from taskgraph.lsp.outline import Outline
from taskgraph.syntax.lexer import tokenize

VALID_SPEC = """data "t.csv" { group = "g", split = folds(3), where = equals("u", "v"), mix = share("s", "F", 0.5) }
join "j.csv" { on = "g", pool = [mean, std] }
input x = "x_*", tfidf("t", min_df = 2)
let m = a, b
defaults task { net = mlp(4, dropout = 0.1), select = ttest(top = 3) }
layer s <- x
task m <- each(x, s) { classes = lo < 1 <= hi, epsilon = 1 }
task y <- hidden(a), oof(b)
stage one = m { optimizer = adam(0.1) }
stage two = y
train { goal = y, schedule = halve(3) }
variant v { drop a }
variant u from v { task y <- s { weight = sweep(1, 2) } }
"""
TOKENS = [str(token) for token in tokenize(VALID_SPEC)]
EDGE_CASE_TOKENS = [
    "inf",
    "nan",
    "none",
    "auto",
    "-1",
    "0",
    "1e999",
    "9" * 5000,
    '""',
    '"*"',
    '"',
    "[]",
    "mlp()",
    "_",
    "a < b",
    "#",
]
VOCABULARY = sorted(
    {*TOKENS, *EDGE_CASE_TOKENS, *(name for model in OPTION_MODELS.values() for name in model.model_fields)}
)
WORDS = [token for token in VOCABULARY if token not in "{}()[],=<-<=\n"]
WORD_INDICES = [index for index, token in enumerate(TOKENS) if token in WORDS]


def check_compiles_or_diagnoses(text, *overrides):
    try:
        spec = build_spec(Source("f.tg", text), Path(), overrides)
    except SpecError as error:
        for diagnostic in error.diagnostics:
            assert diagnostic.hint
            assert str(diagnostic).startswith("error: ")
        return
    for plan in spec.plans.values():
        assert plan.stages
        assert plan.goals
        group_lines(diff_plans(plan, spec.base))


def apply_edits(edits):
    tokens = list(TOKENS)
    for index, replacements in edits:
        tokens[index] = " ".join(replacements)
    return " ".join(tokens)


any_edits = st.lists(
    st.tuples(st.integers(0, len(TOKENS) - 1), st.lists(st.sampled_from(VOCABULARY), max_size=3)), max_size=4
)
word_edits = st.lists(st.tuples(st.sampled_from(WORD_INDICES), st.tuples(st.sampled_from(WORDS))), max_size=2)
texts = st.one_of(
    st.text(),
    st.lists(st.sampled_from(VOCABULARY)).map(" ".join),
    any_edits.map(apply_edits),
    word_edits.map(apply_edits),
)


def test_unedited_spec_is_valid():
    assert len(build_spec(Source("f.tg", apply_edits([])), Path()).plans) == 4


@settings(max_examples=200)
@given(texts, st.integers(0, len(VALID_SPEC)))
def test_arbitrary_text(text, offset):
    check_compiles_or_diagnoses(text)
    outline = Outline(text)
    list_completions(outline, min(offset, len(text)), list)
    get_hover_text(outline, min(offset, len(text)))


@given(
    st.sampled_from(["train", "data", "y", "m", "one", "x"]),
    st.sampled_from(WORDS),
    st.lists(st.sampled_from(VOCABULARY), max_size=4),
)
def test_arbitrary_override(subject, option, value):
    check_compiles_or_diagnoses(VALID_SPEC, f"{subject}.{option}={''.join(value)}")
