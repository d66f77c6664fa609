"""Trains spaCy's default tagger and parser for CPUs on a table of words: spacy_parser.py TABLE DIRECTORY

It is given the table's words and sentences, as taskgraph is. It writes DIRECTORY/predictions.csv for the test rows,
from the checkpoint that was best on the validation rows, and prints the CPU seconds until that one was saved.
"""

import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import spacy
from spacy.cli.init_config import init_config
from spacy.cli.train import train
from spacy.tokens import Doc, DocBin


def build_document(vocabulary: spacy.Vocab, sentence: pd.DataFrame, has_labels: bool) -> Doc:
    """Return the rows of `sentence` as a document, with their tags, heads and relations if `has_labels`."""
    words = sentence["word"].tolist()
    if not has_labels:
        return Doc(vocabulary, words, sent_starts=[index == 0 for index in range(len(words))])
    heads = [int(head) - 1 if int(head) else index for index, head in enumerate(sentence["head"])]
    relations = sentence["relation"].replace("root", "ROOT").tolist()
    return Doc(vocabulary, words, tags=sentence["upos"].tolist(), heads=heads, deps=relations)


def train_pipeline(directory: Path) -> tuple[spacy.Language, dict[str, float]]:
    """Train on the corpora in `directory`. Return the best pipeline, and the CPU seconds until it and in total."""
    config = init_config(lang="en", pipeline=["tagger", "parser"], optimize="efficiency", silent=True)
    config.to_disk(directory / "config.cfg")
    overrides = {
        "paths.train": str(directory / "train.spacy"),
        "paths.dev": str(directory / "valid.spacy"),
        "corpora.train.gold_preproc": True,
        "corpora.dev.gold_preproc": True,
    }
    las_by_seconds = {}
    evaluate = spacy.Language.evaluate
    start = time.process_time()

    def evaluate_and_record(*arguments: object, **keywords: object) -> dict:
        scores = evaluate(*arguments, **keywords)
        elapsed = time.process_time() - start
        las_by_seconds[elapsed] = scores["dep_las"]
        print(f"{elapsed:.0f} s", file=sys.stderr, flush=True)
        return scores

    with patch.object(spacy.Language, "evaluate", evaluate_and_record):
        train(directory / "config.cfg", directory, overrides=overrides)
    total_seconds = time.process_time() - start
    pipeline = spacy.load(directory / "model-best")
    rounded_las = pipeline.meta["performance"]["dep_las"]
    seconds_to_best = min(las_by_seconds, key=lambda seconds: abs(las_by_seconds[seconds] - rounded_las))
    return pipeline, {"seconds_to_best": seconds_to_best, "seconds": total_seconds}


def main(table_path: Path, directory: Path) -> None:
    """Train on the table at `table_path`, write the predictions to `directory`, and print the times as JSON."""
    rows = pd.read_csv(table_path, dtype=str, keep_default_na=False)
    sentences_by_part = {
        name: [sentence for _, sentence in part.groupby("sentence", sort=False)] for name, part in rows.groupby("part")
    }
    directory.mkdir(parents=True, exist_ok=True)
    vocabulary = spacy.blank("xx").vocab
    for name in "train", "valid":
        documents = [build_document(vocabulary, sentence, has_labels=True) for sentence in sentences_by_part[name]]
        DocBin(docs=documents).to_disk(directory / f"{name}.spacy")
    pipeline, times = train_pipeline(directory)

    test_sentences = sentences_by_part["test"]
    documents = pipeline.pipe(build_document(pipeline.vocab, sentence, has_labels=False) for sentence in test_sentences)
    annotations = [
        (word.tag_, 0 if word.head == word else word.head.i + 1, word.dep_.lower())
        for document in documents
        for word in document
    ]
    predictions = pd.DataFrame(annotations, columns=["upos", "head", "relation"])
    predictions = predictions.assign(id=pd.concat(test_sentences)["id"].to_numpy(), variant="base", seed=0)
    predictions.to_csv(directory / "predictions.csv", index=False)
    print(json.dumps(times))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
