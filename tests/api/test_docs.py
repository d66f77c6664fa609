import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run_guide(guide):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to" / guide).read_text(encoding="utf-8"), re.DOTALL)
    namespace = {}
    exec("\n".join(blocks).replace('"specs/', f'"{ROOT.as_posix()}/specs/'), namespace)
    return namespace


def test_python_guide_runs():
    namespace = run_guide("python.md")
    assert len(namespace["run"].variants) == 2
    assert len(namespace["search"].predict(namespace["new"])) == 5


def test_extension_guide_runs():
    assert len(run_guide("extend.md")["run"].predictions) == 400
