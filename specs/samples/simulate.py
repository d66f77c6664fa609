"""Generates the simulated tables of pom.tg, cxd.tg and parsing.tg: `python simulate.py [DIRECTORY]`.

Every value and word is invented. The tables have the corpora's shape, so that the specs run; scores
on them say nothing about the corpora.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import RandomState  # unlike Generator's, its stream is the same in every numpy version

CLIP_COUNT = 400
REVIEWER_COUNT = 160
RATINGS = (
    *("confident", "passionate", "voice_pleasant", "dominant", "credible", "vivid", "expertise", "entertaining"),
    *("reserved", "trusting", "relaxed", "outgoing", "thorough", "nervous", "sentiment", "persuasive", "humorous"),
)
TRAITS = ("passionate", "credible", "persuasive")
# Rater noise attenuates these to the paper's 0.55 (passion) and 0.73 (credibility) with persuasion.
TRAIT_CORRELATIONS = np.array([[1, 0.5, 0.63], [0.5, 1, 0.815], [0.63, 0.815, 1]])
CUE_WORDS = (  # for each trait, the words of those who lack it and of those who have it
    ("okay fine whatever average mild alright", "amazing love thrilling awful stunning incredible"),
    ("umm uhh guess maybe forgot somehow", "director script editing because compared evidence"),
    ("dunno depends anyway perhaps unsure either", "recommend definitely must trust worth promise"),
)
NEUTRAL_WORDS = (
    "the movie a and it was this is i of to that you in story about with but film really just one see like they so "
    "watch time actor scene ending plot music character family friend night city sequel comedy drama rental ticket "
    "minutes hero villain book version camera summer weekend kids beginning middle theatre poster trailer"
)

SPEAKER_COUNT = 300
TURN_COUNT = 4  # for each speaker
IPU_COUNT = 6  # inter-pausal units for each speaker
# For each feature set: its width, then how strongly it shows gender, l1, O, C, E, A, N and a lie.
CXD_FEATURES = {
    "lld": (32, [0.34, 0.14, 0.06, 0.06, 0.13, 0.08, 0.12, 0.11]),
    "liwc": (16, [0.05, 0.18, 0.13, 0.16, 0.08, 0.13, 0.08, 0.11]),
    "dal": (6, [0.05, 0.05, 0.08, 0.05, 0.13, 0.16, 0.13, 0.11]),
    "we": (16, [0.05, 0.22, 0.16, 0.11, 0.05, 0.05, 0.05, 0.08]),
}

SENTENCE_COUNT = 500
# Some words are both nouns and verbs, so that only their neighbours tell which.
AMBIGUOUS_WORDS = "watch paint guard help fish plant cook duck"
WORDS = {
    "NOUN": f"dog river teacher garden window letter horse market child boat stone bird farmer lamp {AMBIGUOUS_WORDS}",
    "VERB": f"see find like carry follow open draw hear visit bring {AMBIGUOUS_WORDS}",
    "ADJ": "old small green quiet heavy bright cold narrow",
    "ADV": "often slowly never gladly",
    "DET": "the a every some",
    "PRON": "we they you",
}
# How often a phrase with this preposition belongs to the verb, and not to the object.
PREPOSITIONS = {"of": 0, "from": 0.2, "with": 0.5, "near": 0.8, "during": 1}


def simulate_pom(rng: RandomState) -> pd.DataFrame:
    """Simulate the POM table: a row for each video review."""
    speaker = np.sort(np.r_[np.arange(REVIEWER_COUNT), rng.randint(REVIEWER_COUNT, size=CLIP_COUNT - REVIEWER_COUNT)])
    # Half of each trait's variance is the speaker's, and half the clip's.
    traits = impose_correlations(rng.randn(REVIEWER_COUNT, 3)[speaker] + rng.randn(CLIP_COUNT, 3), TRAIT_CORRELATIONS)
    latent = {name: 0.5 * traits[:, rng.randint(3)] + 0.85 * rng.randn(CLIP_COUNT) for name in RATINGS}
    latent |= dict(zip(TRAITS, traits.T, strict=True))
    ratings = {name: simulate_mean_rating(rng, values) for name, values in latent.items()}
    topics = rng.dirichlet(10 / np.arange(1, len(NEUTRAL_WORDS.split()) + 1) + 1, size=REVIEWER_COUNT)
    text = pd.Series([simulate_transcript(rng, *clip) for clip in zip(traits, topics[speaker], strict=True)])
    audio = simulate_pooled_features(
        rng, "audio", [index for index in range(43) if index != 7], traits * [0.4, 0.3, 0.2], speaker
    )
    visual = simulate_pooled_features(rng, "visual", list(range(41)), traits * [0.3, 0.36, 0.2], speaker)
    return pd.DataFrame(
        {
            "id": [f"sim{index:03}" for index in range(CLIP_COUNT)],
            "speaker": [f"s{index:03}" for index in speaker],
            "duration_s": rng.gamma(9, 10, CLIP_COUNT).round(2),
            "text": text.where(rng.rand(CLIP_COUNT) < 0.7),
            **ratings,
            **{f"{name}_3": bin_rating(ratings[name]) for name in TRAITS},
            **audio,
            **visual.where(pd.Series(rng.rand(CLIP_COUNT) < 0.5), axis=0),
            "fold": speaker % 10,
        }
    )


def impose_correlations(values: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Mix the columns of `values` so that their sample correlation matrix is exactly `correlations`."""
    whitened = (values - values.mean(0)) @ np.linalg.inv(np.linalg.cholesky(np.cov(values.T))).T
    return whitened @ np.linalg.cholesky(correlations).T


def simulate_mean_rating(rng: RandomState, latent: np.ndarray) -> np.ndarray:
    return (4 + 1.35 * latent + 0.7 * rng.randn(3, len(latent))).round().clip(1, 7).mean(0).round(4)


def bin_rating(rating: np.ndarray) -> np.ndarray:
    return np.select([rating < 3, rating > 5], ["negative", "positive"], "neutral")


def simulate_transcript(rng: RandomState, traits: np.ndarray, topics: np.ndarray) -> str:
    words = list(rng.choice(NEUTRAL_WORDS.split(), rng.randint(60, 120), p=topics))
    for trait, (low_words, high_words), rate in zip(traits, CUE_WORDS, (3, 4, 1.5), strict=True):
        words += list(rng.choice(low_words.split(), rng.poisson(rate * np.exp(-0.6 * trait))))
        words += list(rng.choice(high_words.split(), rng.poisson(rate * np.exp(0.6 * trait))))
    return " ".join(rng.permutation(words))


def simulate_features(
    rng: RandomState, causes: np.ndarray, speaker: np.ndarray, width: int, speaker_scale: float
) -> np.ndarray:
    """Return `width` features, each a random mix of `causes`, a speaker offset scaled by `speaker_scale`, and noise."""
    offsets = speaker_scale * rng.randn(speaker.max() + 1, width)
    return causes @ rng.randn(causes.shape[1], width) + offsets[speaker] + rng.randn(len(causes), width)


def simulate_pooled_features(
    rng: RandomState, prefix: str, numbers: list[int], causes: np.ndarray, speaker: np.ndarray
) -> pd.DataFrame:
    """Return statistics like those pooled over a clip's frames, for the features with these `numbers`."""
    mean = simulate_features(rng, causes, speaker, len(numbers), speaker_scale=0.8)
    std = np.exp(0.25 * simulate_features(rng, causes, speaker, len(numbers), speaker_scale=0.8))
    low, high = ((mean + side * std * rng.uniform(2, 3, mean.shape)).round(2) for side in (-1, 1))
    statistics = {"mean": mean, "std": std, "min": low, "max": high, "range": high - low}
    return pd.DataFrame(
        {
            f"{prefix}_{number:02}_{name}": round_values(column)
            for name, block in statistics.items()
            for number, column in zip(numbers, block.T, strict=True)
        }
    )


def round_values(values: np.ndarray) -> np.ndarray:
    return values.round(2) + 0.0  # no negative zero


def simulate_cxd(rng: RandomState) -> pd.DataFrame:
    """Simulate the CXD table: a row for each turn or inter-pausal unit."""
    female = rng.permutation(np.resize([-1, 1], SPEAKER_COUNT))
    mandarin = rng.permutation(np.resize([-1, 1], SPEAKER_COUNT))
    # Groups differ in how the traits are distributed, and (below) in how they show them.
    shifts = np.outer(female, [0, 0.1, -0.2, 0.35, 0.3]) + np.outer(mandarin, [-0.35, 0.2, -0.2, 0, 0.15])
    traits = shifts + 0.9 * rng.randn(SPEAKER_COUNT, 5)
    speaker = np.repeat(np.arange(SPEAKER_COUNT), TURN_COUNT + IPU_COUNT)
    lying = rng.rand(len(speaker)) < 0.5 + 0.2 * np.tanh(traits @ [0, -0.6, 0.6, -0.4, 0])[speaker]
    causes = np.c_[female[speaker], mandarin[speaker], traits[speaker], np.where(lying, 1, -1)]
    table = {
        "id": [f"sim{index:04}" for index in range(len(speaker))],
        "speaker": [f"s{index:03}" for index in speaker],
        "gender": np.where(female > 0, "F", "M")[speaker],
        "l1": np.where(mandarin > 0, "MC", "SAE")[speaker],
        **dict(zip("OCEAN", (28 + 6 * traits).round().clip(0, 48).astype(int)[speaker].T, strict=True)),
        "unit": np.resize(["turn"] * TURN_COUNT + ["ipu"] * IPU_COUNT, len(speaker)),
        "lie": np.where(lying, "lie", "truth"),
    }
    for prefix, (width, strengths) in CXD_FEATURES.items():
        effects = causes * strengths
        by_group = [0.6 * effects[:, 2:] * group[speaker, None] for group in (female, mandarin)]
        block = simulate_features(rng, np.hstack([effects, *by_group]), speaker, width, speaker_scale=0.5)
        table |= {f"{prefix}_{number:02}": round_values(column) for number, column in enumerate(block.T)}
    return pd.DataFrame(table)


def simulate_sentence(rng: RandomState) -> list[dict]:
    """Sample a sentence from a small grammar, and return a record for each word."""
    words: list[dict] = []

    def add_word(upos: str, relation: str, word: str = "") -> dict:
        word = word or rng.choice(WORDS[upos].split())
        words.append({"position": len(words) + 1, "word": word, "upos": upos, "head": 0, "relation": relation})
        return words[-1]

    def attach(head: dict, *dependents: dict) -> dict:
        for dependent in dependents:
            dependent["head"] = head["position"]
        return head

    def add_noun_phrase(relation: str, *dependents: dict) -> dict:
        dependents += tuple(add_word("DET", "det") for _ in range(rng.rand() < 0.8))
        dependents += tuple(add_word("ADJ", "amod") for _ in range(rng.poisson(0.5)))
        dependents += tuple(add_word("NOUN", "compound") for _ in range(rng.rand() < 0.2))
        return attach(add_word("NOUN", relation), *dependents)

    def add_clause(relation: str, *dependents: dict) -> dict:
        dependents += (add_word("PRON", "nsubj") if rng.rand() < 0.3 else add_noun_phrase("nsubj"),)
        dependents += tuple(add_word("ADV", "advmod") for _ in range(rng.rand() < 0.25))
        verb = attach(add_word("VERB", relation), *dependents)
        noun = add_noun_phrase("obj")
        attach(verb, noun)
        for preposition in rng.choice(list(PREPOSITIONS), rng.poisson(0.7)):
            head, kind = (verb, "obl") if rng.rand() < PREPOSITIONS[preposition] else (noun, "nmod")
            noun = add_noun_phrase(kind, add_word("ADP", "case", preposition))
            attach(head, noun)
        return verb

    root = add_clause("root")
    if rng.rand() < 0.25:
        attach(root, add_clause("conj", add_word("CCONJ", "cc", "and")))
    attach(root, add_word("PUNCT", "punct", "."))
    return words


def simulate_parsing(rng: RandomState) -> pd.DataFrame:
    """Simulate a treebank: a row for each word."""
    words = [{"sentence": number + 1, **word} for number in range(SENTENCE_COUNT) for word in simulate_sentence(rng)]
    return pd.DataFrame(words)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for name, simulate in ("pom", simulate_pom), ("cxd", simulate_cxd), ("parsing", simulate_parsing):
        simulate(RandomState(0)).to_csv(
            output_directory / f"{name}_simulated.csv.gz",
            index=False,
            lineterminator="\n",
            compression={"method": "gzip", "mtime": 0},
        )
