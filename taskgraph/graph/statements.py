"""The kinds of statement, the syntactic shape that each must have, and the validation of their options."""

from collections.abc import Iterable
from dataclasses import dataclass

from taskgraph.diagnostics import Diagnostic, DiagnosticCollector, Span, find_closest_name, make_error, suggest_name
from taskgraph.graph.option_docs import format_default
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.options.node_options import LayerOptions, TaskOptions
from taskgraph.graph.options.option_model import Options, check_unique_options
from taskgraph.graph.options.read_options import JoinOptions
from taskgraph.graph.options.train_options import StageOptions, TrainOptions
from taskgraph.syntax import tree


@dataclass(frozen=True)
class StatementShape:
    """The documentation and the syntax of one kind of statement."""

    description: str
    example: str
    subject_type: type[tree.Atom] | None = tree.Word  # None if it takes no subject
    allows_multiple: bool = False  # whether it takes several subjects
    operator: str = ""


STATEMENT_SHAPES = {
    "data": StatementShape("The table: a row for each example.", 'data "table.csv" { group = "speaker" }', tree.Text),
    "join": StatementShape("More columns, from another table.", 'join "other.csv" { on = "id" }', tree.Text),
    "column": StatementShape(
        "A column that is made from others.", 'column speaker = extract("id", "{*}_*")', operator="="
    ),
    "input": StatementShape("A block of features.", 'input voice = "pitch", "mfcc_*"', operator="="),
    "layer": StatementShape(
        "A network with no label, for tasks to share.", "layer shared <- voice", allows_multiple=True, operator="<-"
    ),
    "task": StatementShape(
        "A network, a label and a loss.", "task emotion <- voice, arousal", allows_multiple=True, operator="<-"
    ),
    "let": StatementShape("A name for a list of names.", "let traits = openness, warmth", operator="="),
    "defaults": StatementShape("Options for every task, or for every layer.", "defaults task { net = linear }"),
    "train": StatementShape("Options for the run and for every stage.", "train { epochs = 50 }", None),
    "stage": StatementShape(
        "A phase that minimises these tasks' losses.", "stage first = arousal, valence", operator="="
    ),
    "names": StatementShape(
        "Display names, for drawings, tables and captions.", 'names { hospdead = "Death in hospital" }', None
    ),
    "variant": StatementShape("Another experiment, as changes to the base.", "variant flat { drop arousal }"),
    "drop": StatementShape("In a variant: removes nodes or stages.", "drop arousal, valence", allows_multiple=True),
}
OPTION_MODELS: dict[str, type[Options]] = {
    "data": DataOptions,
    "join": JoinOptions,
    "layer": LayerOptions,
    "task": TaskOptions,
    "train": TrainOptions,
    "stage": StageOptions,
}
# Names that other tools give an option, with the equivalent here. String similarity would not find these.
_ALIAS_EXAMPLES = {
    **dict.fromkeys(("lr", "rate", "learning_rate"), "train { optimizer = adam(0.001) }"),
    **dict.fromkeys(("dropout", "activation", "batchnorm", "hidden", "width"), "net = mlp(64, dropout = 0.1)"),
    **dict.fromkeys(("folds", "cv", "holdout", "test_size"), "data { split = folds(5) }"),
    **dict.fromkeys(("target", "column"), 'label = "column"'),
    "early_stopping": "train { patience = 10 }",
}


def read_options[Model: Options](model: type[Model], options: Iterable[tree.Option], span: Span) -> Model:
    """Validate `options` as `model`, like `model.from_tree`, with a hint for an option of another statement."""
    diagnostics = DiagnosticCollector()
    known_options = []
    for option in options:
        if option.name.text not in model.model_fields:
            diagnostics.add(_diagnose_unknown_option(model, option.name))
        elif not _resets_option(model, option):
            known_options.append(option)
    with diagnostics.catch_errors():
        validated_options = model.from_tree(known_options, span)
    diagnostics.raise_errors()
    return validated_options


def _diagnose_unknown_option(model: type[Options], word: tree.Word) -> Diagnostic:
    """Return the error for the option `word`, which `model` lacks, with a hint at where it belongs or what it meant."""
    name = word.text
    owner_kinds = [f"`{kind}`" for kind, other_model in OPTION_MODELS.items() if name in other_model.model_fields]
    if owner_kinds:
        hint = f"it is an option of {' and '.join(owner_kinds)}"
        return Diagnostic(f"`{name}` does not belong here", word.span, hint, code="unknown_option")
    hint = (
        f"for example: {_ALIAS_EXAMPLES[name]}" if name in _ALIAS_EXAMPLES else suggest_name(name, model.model_fields)
    )
    return Diagnostic(f"unknown option `{name}`", word.span, hint, code="unknown_option")


def _resets_option(model: type[Options], option: tree.Option) -> bool:
    """Return whether `option` undoes what the base or the defaults set, as `epsilon = none` and `classes = auto` do."""
    name = option.name.text
    is_optional = model.model_fields[name].default is None
    return is_optional and isinstance(option.value, tree.Word) and option.value.text == format_default(model, name)


def check_shape(statement: tree.Statement) -> None:
    """Raise `SpecError` unless the subjects, operator and options of `statement` suit its kind."""
    kind = statement.kind.text
    subjects = statement.subjects
    if kind not in STATEMENT_SHAPES:
        raise make_error(f"unknown statement `{kind}`", statement.kind.span, _suggest_statement(statement))
    shape = STATEMENT_SHAPES[kind]
    hint = f"for example: {shape.example}"
    expected_subject = "a file in quotes" if shape.subject_type is tree.Text else "a bare name"
    if not subjects and shape.subject_type and kind != "data":
        raise make_error(f"`{kind}` needs {expected_subject}", statement.kind.span, hint)
    for index, subject in enumerate(subjects):
        if shape.subject_type is None or (index > 0 and not shape.allows_multiple):
            raise make_error(f"`{kind}` takes {'one' if shape.subject_type else 'no'} name", subject.span, hint)
        if not isinstance(subject, shape.subject_type):
            raise make_error(f"`{kind}` needs {expected_subject}", subject.span, hint)
    if statement.operator and statement.operator.text != shape.operator:
        raise make_error(f"`{kind}` does not take `{statement.operator.text}`", statement.operator.span, hint)
    if kind == "let" and not statement.values:
        raise make_error("`let` needs a list of names", subjects[0].span, hint)
    if statement.options and kind not in (*OPTION_MODELS, "defaults", "names"):
        raise make_error(f"`{kind}` takes no options", statement.options[0].name.span, hint)
    if kind == "defaults" and subjects[0].text not in ("task", "layer"):
        raise make_error(f"there are no defaults for `{subjects[0].text}`", subjects[0].span, "write `task` or `layer`")
    check_unique_options(statement.options)


def _suggest_statement(statement: tree.Statement) -> str:
    """Return a hint for a `statement` whose first word is not a kind of statement."""
    word = statement.kind.text
    if statement.operator and not statement.subjects:
        for kind, model in OPTION_MODELS.items():
            if word in model.model_fields:
                return f"an option goes in braces: {kind} {{ {word} = ... }}"
        kinds = ("task", "layer") if statement.operator.text == "<-" else ("input", "let")
        return "start with its kind: " + " or ".join(f"`{kind} {word}`" for kind in kinds)
    if statement.options and not statement.subjects and not find_closest_name(word, STATEMENT_SHAPES):
        return f"start with its kind: `task {word}`"
    return suggest_name(word, STATEMENT_SHAPES)
