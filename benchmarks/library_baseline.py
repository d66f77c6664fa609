"""The baseline of features.py: each feature as a researcher would write it with the standard libraries."""

import base64
import io
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from input_kinds import IMAGE_SIZE, MEMBER_COUNT
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.inspection import permutation_importance
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

RESAMPLE_COUNT = 200
EXPLAINED_ROW_COUNT = 2000


@cache
def _load_encoder(directory):
    from transformers import AutoModel

    return AutoModel.from_pretrained(directory / "encoder").eval()


def _embed_images(cells, directory):
    """Return the encoder's vector for each of `cells`, which are file names in `directory` or base64 content."""
    import torch
    from PIL import Image

    files = [directory / cell if cell.endswith(".png") else io.BytesIO(base64.b64decode(cell)) for cell in cells]
    pixels = np.stack([Image.open(file).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE)) for file in files])
    with torch.inference_mode():
        batches = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1).split(32)
        return torch.cat([_load_encoder(directory)(batch).pooler_output.flatten(1) for batch in batches]).numpy()


class BaselineEnsemble(ClassifierMixin, BaseEstimator):
    """`MEMBER_COUNT` members. Each is a net of 64 neurons and, for a table, LightGBM, with early stopping."""

    def __init__(self, kind, directory):
        self.kind = kind
        self.directory = directory

    def fit(self, rows, y):
        """Fit the members to the data frame `rows` and the boolean labels `y`."""
        x, unit_indices = self._build_unit_inputs(rows)
        y = pd.Series(y).groupby(unit_indices).first().to_numpy()
        self.classes_ = np.array([False, True])
        self.models_ = []
        for seed in range(MEMBER_COUNT):
            net = MLPClassifier(
                64, early_stopping=True, n_iter_no_change=5, learning_rate_init=0.003, random_state=seed
            )
            pipeline = make_pipeline(self._make_transformer(), net).fit(x, y)
            self.models_.append(pipeline)
            if self.kind not in ("text", "media"):
                transformer = pipeline[0]
                self.models_.append(make_pipeline(transformer, self._fit_trees(transformer.transform(x), y, seed)))
        return self

    def predict_proba(self, rows):
        """Return the members' mean class probabilities for each of `rows`."""
        x, unit_indices = self._build_unit_inputs(rows)
        return np.mean([model.predict_proba(x) for model in self.models_], 0)[unit_indices]

    def _build_unit_inputs(self, rows):
        """Return one row of inputs for each unit that has a label, and the index of the unit of each of `rows`."""
        if self.kind == "levels":
            pooled = rows.groupby("unit").agg(["mean", "min", "max"])
            return pooled.to_numpy(), pooled.index.get_indexer(rows["unit"])
        inputs = _embed_images(rows["x_image"], self.directory) if self.kind == "media" else rows
        return inputs, np.arange(len(rows))

    def _make_transformer(self):
        if self.kind == "text":
            return make_column_transformer((TfidfVectorizer(min_df=2, ngram_range=(1, 2), dtype=np.float32), "x_text"))
        return OneHotEncoder(handle_unknown="ignore") if self.kind == "categories" else StandardScaler()

    def _fit_trees(self, x, y, seed):
        import lightgbm

        is_validation = np.random.default_rng(seed).random(len(y)) < 0.1
        trees = lightgbm.LGBMClassifier(n_estimators=2000, learning_rate=0.05, n_jobs=1, verbosity=-1)
        callbacks = [lightgbm.early_stopping(50, verbose=False)]
        return trees.fit(
            x[~is_validation], y[~is_validation], eval_X=x[is_validation], eval_y=y[is_validation], callbacks=callbacks
        )


class BaselineWorkflow:
    """The steps of `features.TaskgraphWorkflow`, on the case of `kind` in `directory`."""

    def __init__(self, kind: str, directory: Path) -> None:
        self.directory = directory
        self.model = BaselineEnsemble(kind, directory)
        if kind == "media":
            _load_encoder(directory)  # This counts as startup, since each script would load it.

    def train(self):
        """Fit the model, and predict the test rows."""
        table = pd.read_parquet(self.directory / "table.parquet")
        is_test = (table.pop("part") == "test").to_numpy()
        y = (table.pop("y") == "yes").to_numpy()
        self.test_rows = table[is_test]
        self.test_labels = y[is_test]
        self.model.fit(table[~is_test], y[~is_test])
        self.test_probabilities = self.model.predict_proba(self.test_rows)[:, 1]

    def compute_test_loss(self):
        """Return the log-loss on the test rows."""
        return metrics.log_loss(self.test_labels, self.test_probabilities)

    def predict(self):
        """Write predictions for the new rows."""
        rows = pd.read_parquet(self.directory / "new.parquet").drop(columns=["y", "part"])
        pd.DataFrame(self.model.predict_proba(rows)).to_csv(self.directory / "baseline.csv")

    def explain(self):
        """Compute permutation importances."""
        rows = self.test_rows[:EXPLAINED_ROW_COUNT]
        labels = self.test_labels[:EXPLAINED_ROW_COUNT]
        permutation_importance(self.model, rows, labels, scoring="neg_log_loss", random_state=0)

    def export(self):
        """Export one net, with no features or trees, which is a lower bound on the time of torch's exporter."""
        import torch

        width = self.model.models_[0][-1].n_features_in_
        net = torch.nn.Sequential(torch.nn.Linear(width, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).eval()
        shapes = [{0: torch.export.Dim("rows")}]
        torch.onnx.export(net, (torch.zeros(2, width),), self.directory / "baseline.onnx", dynamic_shapes=shapes)

    def create_app(self):
        """Return an ASGI application that serves the model."""
        from fastapi import FastAPI

        app = FastAPI()

        @app.post("/predict")
        def predict(records: list[dict]) -> list[list[float]]:
            return self.model.predict_proba(pd.DataFrame(records)).tolist()

        return app

    def write_report(self):
        """Compute three scores with bootstrap intervals, and draw a ROC curve."""
        from matplotlib.figure import Figure

        labels = self.test_labels
        probabilities = self.test_probabilities
        resamples = np.random.default_rng(0).integers(len(labels), size=(RESAMPLE_COUNT, len(labels)))
        for metric in metrics.roc_auc_score, metrics.brier_score_loss, metrics.average_precision_score:
            np.percentile([metric(labels[rows], probabilities[rows]) for rows in resamples], [2.5, 97.5])
        figure = Figure()
        figure.subplots().plot(*metrics.roc_curve(labels, probabilities)[:2])
        figure.savefig(self.directory / "baseline.svg")
