"""Copies a bundled spec, with its sample table."""

from pathlib import Path

from taskgraph.api.specs import load_spec
from taskgraph.diagnostics import make_error, suggest_name

_WHEEL_DIRECTORY = Path(__file__).parent / "specs"
SPEC_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else Path(__file__).parents[2] / "specs"
_SAMPLE_SUFFIX = "_simulated.csv.gz"  # a spec is a template if it has such a table to run on
TEMPLATES = sorted(path.name.removesuffix(_SAMPLE_SUFFIX) for path in SPEC_DIRECTORY.glob(f"samples/*{_SAMPLE_SUFFIX}"))


def copy_template(name: str, output_path: Path) -> Path:
    """Copy the template `name` to `output_path` and its table beside it, and return the path of the table."""
    if name not in TEMPLATES:
        raise make_error(f"there is no template `{name}`", hint=suggest_name(name, TEMPLATES))
    spec_path = SPEC_DIRECTORY / f"{name}.tg"
    sample_path = load_spec(spec_path).base.data.file
    sample_bytes = sample_path.read_bytes()
    table_path = output_path.parent / sample_path.relative_to(SPEC_DIRECTORY)
    if table_path.exists() and table_path.read_bytes() != sample_bytes:
        hint = "choose another directory with --out"
        raise make_error(f"{table_path} exists, and is not the template's table", hint=hint)
    table_path.parent.mkdir(parents=True, exist_ok=True)
    table_path.write_bytes(sample_bytes)
    output_path.write_bytes(spec_path.read_bytes())
    return table_path
