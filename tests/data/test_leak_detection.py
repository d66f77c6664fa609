"""Keys and duplicates are found from the rows. Each simulated table knows which of its rows belong together."""

import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist

import taskgraph
from taskgraph.data.detection.neighbors import cluster_points, find_nearest_targets
from taskgraph.diagnostics import SpecError
from taskgraph.features.prepare import prepare_variants
from taskgraph.scaffold.spec_writer import write_spec

PREDEFINED_SPLIT = 'split = holdout("part")'


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def prepare_frame(frame, data="", inputs='"x*"', task=""):
    spec = taskgraph.loads(f'data "t.csv" {{ {data} }}\ninput x = {inputs}\ntask y <- x {{ {task} }}').spec
    return prepare_variants(spec, [spec.base], frame)[0][0]


def list_input_columns(variant):
    return {column for blocks in variant.blocks.values() for block in blocks for column in block.columns}


def compute_leaked_fraction(variant, entities):
    """Return the fraction of rows that are tested while another row of their entity is trained on."""
    folds = variant.dataset.folds
    return np.concatenate([np.isin(entities[fold.test], entities[fold.training]) for fold in folds]).mean()


def count_groups(variant):
    return len(np.unique(variant.dataset.groups))


def create_frame(features, labels):
    return pd.DataFrame(features).add_prefix("x").assign(y=labels)


def simulate_entities(rng, entities, noise=0.1, dimensions=6):
    """Return rows whose features are their entity's plus `noise`, with a random label for each entity."""
    count = entities.max() + 1
    features = rng.normal(size=(count, dimensions))[entities] + rng.normal(0, noise, (len(entities), dimensions))
    return create_frame(features, rng.permutation(count)[entities] % 2)


def simulate_texts(rng, count):
    vocabulary = ["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (1000, 5))]
    return [" ".join(rng.choice(vocabulary, rng.integers(8, 20))) for _ in range(count)]


PATIENTS = np.repeat(np.arange(60), 6)
PAIRS = np.tile(np.arange(200), 2)


@pytest.mark.parametrize("names", [("patient", "session"), ("q1", "q2"), ("q1", "session"), ("session", "patient")])
@pytest.mark.parametrize("sessions", [np.arange(360) % 6, np.arange(360) // 2], ids=["crossed", "nested"])
def test_outer_key_wins(rng, names, sessions):
    frame = simulate_entities(rng, PATIENTS, noise=0.6).assign(**{names[1]: sessions, names[0]: PATIENTS})
    variant = prepare_frame(frame)
    assert compute_leaked_fraction(variant, PATIENTS) == 0
    assert count_groups(variant) == 60


@pytest.mark.parametrize("is_placeholder", [True, False])
def test_key_with_dominant_value(rng, is_placeholder):
    entities = np.r_[PATIENTS, 60 + np.arange(400) * is_placeholder]
    names = np.where(entities < 60, entities.astype(str), "anonymous")
    variant = prepare_frame(simulate_entities(rng, entities, noise=0.6).assign(q=names))
    assert compute_leaked_fraction(variant, entities) == 0
    assert count_groups(variant) == entities.max() + 1


@pytest.mark.parametrize(("name", "shuffle"), [("animal_id", True), ("q", True), ("q", False)])
def test_wildcard_key_without_support(rng, name, shuffle):
    entities = rng.permutation(PATIENTS) if shuffle else np.repeat(np.arange(60), rng.integers(1, 12, 60))
    frame = simulate_entities(rng, entities, noise=100).assign(**{name: [f"k{entity}" for entity in entities]})
    variant = prepare_frame(frame, inputs='"*"')
    assert compute_leaked_fraction(variant, entities) == 0
    assert name not in list_input_columns(variant)


@pytest.mark.parametrize("data", ["", 'group = "cage"'])
def test_key_numbered_by_label(rng, data):
    frame = create_frame(rng.normal(size=(360, 4)), PATIENTS < 30).assign(mouse=PATIENTS + 1)
    variant = prepare_frame(frame.assign(cage=PATIENTS // 2) if data else frame, data, '"*"')
    assert compute_leaked_fraction(variant, PATIENTS) == 0
    assert "mouse" not in list_input_columns(variant)


@pytest.mark.parametrize("value_count", [6, 60])
def test_name_alone_is_no_key(rng, value_count):
    features = rng.normal(size=(400, 4))
    frame = create_frame(features, features[:, 0] > 0).assign(session=rng.integers(value_count, size=400))
    assert count_groups(prepare_frame(frame)) == 400


def test_crossed_keys_need_choice(rng):
    students, items = np.divmod(np.arange(900), 30)
    features = np.c_[rng.normal(size=(30, 4))[students], rng.normal(size=(30, 4))[items]]
    labels = np.linspace(-1, 1, 30)[rng.permutation(30)]
    frame = create_frame(features + rng.normal(0, 0.1, features.shape), labels[students] + labels[items])
    with pytest.raises(SpecError, match="depends on both"):
        prepare_frame(frame.assign(a=students, b=items))


VISITS = np.arange(360) % 6
INDIRECT_KEYS = {
    "non-integer": {"q": PATIENTS * 1.5 + 0.25},
    "spellings": {"q": [("P{}", "P-{}", "p {:03}")[row % 3].format(patient) for row, patient in enumerate(PATIENTS)]},
    "two columns": {"site": PATIENTS // 10, "q": PATIENTS % 10},
    "restarting patient": {"site": PATIENTS // 4, "patient": PATIENTS % 4, "session": VISITS},
    "three columns": {"a": PATIENTS // 20, "b": PATIENTS // 4 % 5, "c": PATIENTS % 4},
    **{
        template: {"q": [template.format(patient, visit) for patient, visit in zip(PATIENTS, VISITS, strict=True)]}
        for template in ("s{}_t{}", "P{:03}-{:02}.dat", "t{1}s{0}")
    },
}


@pytest.mark.parametrize("name", INDIRECT_KEYS)
@pytest.mark.parametrize("inputs", ['"x*"', '"*"'])
def test_indirect_key_is_detected(rng, name, inputs):
    frame = simulate_entities(rng, PATIENTS, noise=0.5).assign(**INDIRECT_KEYS[name]).sample(frac=1, random_state=0)
    variant = prepare_frame(frame, inputs=inputs)
    assert compute_leaked_fraction(variant, PATIENTS[frame.index]) == 0
    assert count_groups(variant) == 60


@pytest.mark.parametrize("name", ["non-integer", "two columns", "s{}_t{}"])
def test_new_keeps_indirect_key(rng, tmp_path, name):
    frame = simulate_entities(rng, PATIENTS, noise=0.5).assign(**INDIRECT_KEYS[name]).sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "t.csv", index=False)
    write_spec(tmp_path / "t.csv", "y", [], [], tmp_path / "t.tg")
    spec = taskgraph.load(tmp_path / "t.tg").spec
    assert compute_leaked_fraction(prepare_variants(spec, [spec.base])[0][0], PATIENTS[frame.index]) == 0


def test_id_part_crosses_predefined_split(rng):
    frame = simulate_entities(rng, PATIENTS, noise=0.5).assign(**INDIRECT_KEYS["s{}_t{}"])
    with pytest.raises(SpecError, match='a part of "q" is on two sides'):
        prepare_frame(frame.assign(part=np.where(VISITS < 4, "train", "test")), PREDEFINED_SPLIT + ', id = "q"')


def test_design_factors_are_no_key(rng):
    first, second = np.divmod(PATIENTS, 10)
    frame = create_frame(np.c_[first, second, rng.normal(size=(360, 4))], (first + second) % 2)
    assert count_groups(prepare_frame(frame)) == 360


@pytest.mark.parametrize("is_sorted_by_label", [False, True])
@pytest.mark.parametrize("size", [2, 6])
def test_consecutive_rows_stay_together(rng, is_sorted_by_label, size):
    entities = np.arange(360) // size
    frame = simulate_entities(rng, entities, noise=0.5)
    if is_sorted_by_label:
        frame = frame.sort_values("y", kind="stable")
    variant = prepare_frame(frame)
    assert compute_leaked_fraction(variant, entities[frame.index]) < 0.05
    assert count_groups(variant) >= 20


def test_sorted_classes_are_no_runs(rng):
    classes = np.arange(600) // 20
    frame = simulate_entities(rng, classes).assign(y=[f"c{index}" for index in classes])
    assert count_groups(prepare_frame(frame)) == 600


def test_small_exact_category_stops(rng):
    entities = rng.integers(80, size=320)
    frame = simulate_entities(rng, entities, noise=100).assign(q=[f"k{entity}" for entity in entities])
    with pytest.raises(SpecError, match='one value of "q" share their label'):
        prepare_frame(frame, inputs='"*"')
    assert "q" in list_input_columns(prepare_frame(frame, inputs='"*", "q"'))
    noisy_frame = frame.assign(y=frame["y"] ^ (rng.random(320) < 0.1))
    assert count_groups(prepare_frame(noisy_frame, inputs='"*"')) == 320


def test_blank_keys_join_their_entity(rng):
    entities = rng.permutation(PATIENTS)
    is_blank = rng.random(360) < 0.4
    frame = simulate_entities(rng, entities, noise=0.5).assign(q=np.where(is_blank, np.nan, entities))
    groups = prepare_frame(frame).dataset.groups
    is_partner = (entities[is_blank, None] == entities[~is_blank]) & (groups[is_blank, None] == groups[~is_blank])
    assert is_partner.any(1).mean() > 0.7


@pytest.mark.parametrize(("target_count", "min_recall"), [(100, 1), (1500, 0.95)])
def test_nearest_targets_match_scipy(rng, target_count, min_recall):
    targets = rng.normal(size=(target_count, 4))
    queries = rng.normal(size=(200, 4))
    expected = cdist(queries, targets).argsort(1)[:, :3]
    assert np.mean(find_nearest_targets(queries, targets, 3, rng) == expected) >= min_recall


@pytest.mark.parametrize("dimensions", [3, 8, 200])
@pytest.mark.parametrize("copy_count", [20, 200])
def test_rounded_rows_stay_together(rng, dimensions, copy_count):
    features = rng.normal(size=(200, dimensions))
    entities = PAIRS[: 200 + copy_count]
    frame = create_frame(np.r_[features, features[:copy_count].round(2)], rng.integers(2, size=200)[entities])
    variant = prepare_frame(frame)
    assert compute_leaked_fraction(variant, entities) == 0
    assert count_groups(variant) > 180


@pytest.mark.parametrize(("count", "size"), [(60, 6), (25, 30), (3000, 2)])
def test_repeated_measurements_without_key(rng, count, size):
    entities = rng.permutation(np.arange(count * size) % count)
    variant = prepare_frame(simulate_entities(rng, entities, dimensions=10))
    assert compute_leaked_fraction(variant, entities) < 0.02
    assert count_groups(variant) > 0.8 * count


def test_constant_traits_without_key(rng):
    frame = simulate_entities(rng, PATIENTS, noise=0, dimensions=4)
    frame[["xa", "xb"]] = rng.normal(size=(360, 2))
    assert compute_leaked_fraction(prepare_frame(frame), PATIENTS) == 0


@pytest.mark.parametrize(
    "edit", [lambda text: text.upper() + "!", lambda text: text.partition(" ")[2], lambda text: "RT @someone: " + text]
)
def test_edited_texts_stay_together(rng, edit):
    texts = simulate_texts(rng, 200)
    frame = pd.DataFrame({"t": [*texts, *map(edit, texts)], "y": rng.integers(2, size=200)[PAIRS]})
    variant = prepare_frame(frame, inputs='text("t")')
    assert compute_leaked_fraction(variant, PAIRS) == 0
    assert count_groups(variant) > 180


def test_duplicates_join_named_groups(rng):
    entities = PAIRS[:220]
    sites = rng.integers(150, size=220)
    variant = prepare_frame(simulate_entities(rng, entities, noise=0).assign(site=sites), 'group = "site"')
    assert compute_leaked_fraction(variant, entities) == compute_leaked_fraction(variant, sites) == 0


def test_duplicates_linking_all_groups_stop(rng):
    frame = simulate_entities(rng, PAIRS, noise=0).assign(site=rng.integers(10, size=400))
    with pytest.raises(SpecError, match='link too many groups of "site"'):
        prepare_frame(frame, 'group = "site"')
    assert count_groups(prepare_frame(frame[:202], 'group = "site"')) == 10


@pytest.mark.parametrize(("copy_count", "decimals"), [(1, 12), (40, 12), (60, 12), (60, 2)])
def test_duplicate_units_stay_together(rng, copy_count, decimals):
    frame = simulate_entities(rng, PATIENTS, noise=1).round(12).assign(patient=PATIENTS)
    copies = frame[frame["patient"] < copy_count].round(decimals)
    frame = pd.concat([frame, copies.assign(patient=copies["patient"] + 1000)[::-1]], ignore_index=True)
    variant = prepare_frame(frame, task='per = "patient"')
    assert compute_leaked_fraction(variant, frame["patient"].to_numpy() % 1000) == 0


def test_coarse_units_are_distinct(rng):
    frame = create_frame(rng.integers(2, size=(360, 1)), PATIENTS % 2).assign(patient=PATIENTS)
    assert count_groups(prepare_frame(frame, task='per = "patient"')) == 60


@pytest.mark.parametrize(
    ("key", "data", "message"),
    [
        ("patient", PREDEFINED_SPLIT, 'the same "patient"'),
        ("q", 'split = folds("part")', 'the same "q"'),
        ("q", PREDEFINED_SPLIT + ', group = "visit"', 'the same "q"'),
        (None, PREDEFINED_SPLIT, "duplicate rows are on two sides"),
    ],
)
def test_leaking_predefined_split_stops(rng, key, data, message):
    frame = simulate_entities(rng, PATIENTS).assign(part=np.tile(["train"] * 4 + ["test"] * 2, 60))
    if key:
        frame = frame.assign(**{key: PATIENTS}, visit=np.arange(360) // 2)
    with pytest.raises(SpecError, match=message):
        prepare_frame(frame, data)
    assert len(prepare_frame(frame, PREDEFINED_SPLIT + ", group = none").dataset.folds[0].test) == 120


def test_leaking_test_file_stops(rng, tmp_path):
    frame = simulate_entities(rng, np.arange(400))
    frame[:380].to_csv(tmp_path / "train.csv", index=False)
    frame[370:].to_csv(tmp_path / "test.csv", index=False)
    (tmp_path / "s.tg").write_text('data "train.csv" { split = test("test.csv") }\ninput x = "x*"\ntask y <- x')
    spec = taskgraph.load(tmp_path / "s.tg").spec
    with pytest.raises(SpecError, match=r"line 372 of .*train.csv has the same .* line 2 of .*test.csv"):
        prepare_variants(spec, [spec.base])


def test_subclass_crosses_predefined_split(rng):
    """A column of ten subclasses is no person, if the spec names its group."""
    subclasses = rng.integers(10, size=360)
    frame = simulate_entities(rng, subclasses, noise=0.8).assign(subclass=subclasses, patient=PATIENTS)
    frame["part"] = np.where(PATIENTS % 4, "train", "test")
    assert count_groups(prepare_frame(frame, PREDEFINED_SPLIT + ', group = "patient"')) == 60


def test_clean_predefined_split_runs(rng):
    frame = simulate_entities(rng, PATIENTS).assign(patient=PATIENTS, session=np.arange(360) % 6)
    variant = prepare_frame(frame.assign(part=np.where(PATIENTS % 4, "train", "test")), PREDEFINED_SPLIT)
    assert count_groups(variant) == 60


def test_chance_matches_cross_predefined_split(rng):
    features = rng.integers(2, size=(1000, 12))
    frame = create_frame(features, features[:, 0]).assign(part=rng.choice(["train", "test"], 1000))
    words = rng.integers(12, size=(1000, 3))
    frame["t"] = [f"the w{first} was very w{second} and w{third} today" for first, second, third in words]
    for inputs in '"x*"', 'text("t")':
        assert len(prepare_frame(frame, PREDEFINED_SPLIT, inputs).dataset.folds) == 1


@pytest.mark.parametrize(("count", "size"), [(3, 100), (8, 20), (15, 200)])
def test_large_clusters_are_no_groups(rng, count, size):
    frame = simulate_entities(rng, np.repeat(np.arange(count), size))
    assert count_groups(prepare_frame(frame)) == count * size


@pytest.mark.parametrize("latent_dimensions", [1, 2, 5])
def test_smooth_signal_is_no_group(rng, latent_dimensions):
    latent = rng.normal(size=(600, latent_dimensions))
    frame = create_frame(np.c_[latent, np.sin(latent), latent**2], np.sin(4 * latent).sum(1)).sort_values("y")
    assert count_groups(prepare_frame(frame)) == 600


def test_named_category_stays_feature(rng):
    stores = rng.integers(200, size=1200)
    frame = simulate_entities(rng, stores, noise=0, dimensions=3).assign(xa=rng.normal(size=1200), store=stores)
    assert count_groups(prepare_frame(frame, inputs='"x*", category("store")')) == 1200


@pytest.mark.parametrize(("patient", "session"), [("patient", "session"), ("q1", "session")])
def test_new_picks_same_key(rng, tmp_path, patient, session):
    frame = simulate_entities(rng, PATIENTS, noise=0.4).assign(**{session: np.arange(360) % 6, patient: PATIENTS})
    frame.assign(fold=np.arange(360) % 3).to_csv(tmp_path / "t.csv", index=False)
    write_spec(tmp_path / "t.csv", "y", [], [], tmp_path / "t.tg")
    options = taskgraph.load(tmp_path / "t.tg").spec.base.data.options
    assert options.group == patient
    assert not options.split_column


def test_new_leaves_placeholders_ungrouped(rng, tmp_path):
    entities = np.r_[PATIENTS, 60 + np.arange(400)]
    frame = simulate_entities(rng, entities, noise=0.4).assign(user=np.where(entities < 60, entities, -1))
    frame.to_csv(tmp_path / "t.csv", index=False)
    write_spec(tmp_path / "t.csv", "y", [], [], tmp_path / "t.tg")
    spec = taskgraph.load(tmp_path / "t.tg").spec
    assert count_groups(prepare_variants(spec, [spec.base])[0][0]) == 460


def test_clustering_matches_scipy(rng):
    points = np.repeat(rng.normal(size=(50, 8)), 5, axis=0) + rng.normal(0, 0.15, (250, 8))
    expected = fcluster(linkage(points, "average", "sqeuclidean"), 1.2**2, "distance")
    clusters = cluster_points(points, 1.2, rng)
    assert ((clusters[:, None] == clusters) == (expected[:, None] == expected)).all()
