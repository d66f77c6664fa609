"""Simulated tables with levels."""

from pathlib import Path

import numpy as np
import pandas as pd

import taskgraph

SPEC_DIRECTORY = Path(__file__).parents[2] / "specs"
SHORT_TRAINING = "train { members = 2, epochs = 3 }"


def make_visits(patients=48, seed=0):
    """Return visits nested in stays, which are nested in patients.

    `rose` compares a visit with the previous one, `ill` is a label of the patient, and `long` one of the stay. `like`
    points to the previous visit to the same ward.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for patient in range(patients):
        ill = rng.random() < 0.5
        previous_x = 0
        last_day_by_ward = {}
        day = 0
        for stay in range(rng.integers(1, 4)):
            level = rng.normal()
            for _ in range(rng.integers(1, 5)):
                day = day + 1
                x = rng.normal()
                ward = rng.choice(["east", "west", "north"])
                note = " ".join(rng.choice(["pain", "fever", "fine", "rest"][: 2 if ill else 4], 3))
                note += f" word{rng.integers(60)}"
                rows.append(
                    {"id": f"v{seed}_{len(rows)}", "patient": f"p{seed}_{patient}", "stay": stay, "day": day}
                    | {"x_0": x, "x_1": ill + rng.normal(), "x_2": level + 0.3 * rng.normal(), "ward": ward}
                    | {"drug": f"d{rng.integers(20)}", "said": note, "rose": "yes" if x > previous_x else "no"}
                    | {
                        "ill": "yes" if ill else "no",
                        "long": level,
                        "like": last_day_by_ward.get(ward, 0),
                        "part": patient % 2,
                    }
                )
                previous_x = x
                last_day_by_ward[ward] = day
    return pd.DataFrame(rows)


def make_sentences(count=120):
    """Return the first `count` sample sentences, with the spans of noun phrases in `chunk`."""
    rows = pd.read_csv(SPEC_DIRECTORY / "samples" / "parsing_simulated.csv.gz").query("sentence <= @count")
    is_in_phrase = rows.upos.isin(["DET", "ADJ", "NOUN"])
    return rows.assign(
        chunk=np.where(is_in_phrase, np.where(is_in_phrase.shift(fill_value=False), "I-np", "B-np"), "O")
    )


def make_spec(body, data='split = folds("part")', train=SHORT_TRAINING):
    """Return a spec with the statements in `body`, and the inputs that they read."""
    inputs = ""
    if "<- x" in body:
        inputs += 'input x = "x_*", "ward", "drug"\n'
    if "said" in body:
        inputs += 'input said = text("said")\n'
    return f'data "simulated.csv" {{ id = "id", order = "day", {data} }}\n{inputs}{body}\n{train}\n'


def run_spec(spec, rows, out, **options):
    return taskgraph.loads(spec).run(rows, out=out, jobs=1, quiet=True, **options)


def get_numeric_values(frame):
    return frame.select_dtypes("number").to_numpy(float)
