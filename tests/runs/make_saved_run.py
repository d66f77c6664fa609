"""Write the tiny saved run of the current format: python tests/runs/make_saved_run.py

Once a format is released its directory must never change; raise FORMAT_VERSION and keep it.
"""

import re
import shutil
import tempfile
from pathlib import Path

import pandas as pd
from sample import make_table, write_project

import taskgraph
from taskgraph.storage.run_record import FORMAT_VERSION

SPEC = """# Simulated data.
data "simulated.csv" { id = "id", group = "speaker", split = holdout(0.1) }
input plain = "x_1", "x_2", "x_3", "colour"
input words = tfidf("said"), lexicon("said", "words.dic")
input prose = text("note")
task tone <- plain, words { classes = median, select = ttest(top = 4), net = mlp(3, batchnorm = true), epsilon = 1.1 }
task high <- plain { label = "size", classes = no < 60 <= yes, balance = weights }
task size <- plain, prose, tone
task level <- plain { label = "size", net = trees(rounds = 4) }
train { goal = size, members = 1, epochs = 8, batch = 8 }

variant levels {
  drop tone, high, level
  input spelling = word("colour")
  layer among <- spelling { context = whole("speaker"), net = auto(width = 4) }
  task before <- among { context = whole("speaker"), loss = tree, net = auto(width = 4) }
  task odd <- among, before, plain { per = "speaker", net = auto(width = 4), threshold = f1 }
  task size <- at(before, among), odd { net = mlp(4), interval = 0.8 }
}
"""


def make_rows(row_count, seed):
    table = make_table(row_count, seed)
    table = table.assign(before=table.groupby("speaker").cumcount(), odd=pd.factorize(table.speaker)[0] % 2)
    return table.assign(note=table.x_3.map(lambda value: "quite so" if value > 0 else "not so"))


output_directory = Path(__file__).with_name("saved") / f"format{FORMAT_VERSION}"
shutil.rmtree(output_directory, ignore_errors=True)
with tempfile.TemporaryDirectory() as project:
    run = taskgraph.load(write_project(Path(project), SPEC, make_rows(60, 0))).run(out=output_directory / "run", jobs=1)
for path in run.folder.iterdir():  # delete what can be rebuilt from results.safetensors
    if path.name not in ("run.json", "spec.tg", "results.safetensors", "predictions.csv", "models", "files"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
make_rows(6, 1).to_csv(output_directory / "simulated_rows.csv", index=False)
run.model().predict_to(output_directory / "expected.csv", output_directory / "simulated_rows.csv", given="tone")
run.model("levels").predict_to(output_directory / "expected_levels.csv", output_directory / "simulated_rows.csv")
record_path = run.folder / "run.json"  # its paths lead to a temporary directory
record_path.write_text(re.sub(r'(_folder": )".*"', r'\1""', record_path.read_text()))
for manifest in output_directory.glob(".*.taskgraph"):
    manifest.unlink()
(output_directory.parent / ".gitattributes").write_text("# Checksums cover these files' line ends.\n* -text\n")
