"""The four searches by GridSearchCV(n_jobs=-1). Writes each winner's parameters.

usage: reference_sklearn.py DATA GRIDS.yaml WINNERS.json
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight


class Logistic(LogisticRegression):
    """Without this, the liblinear candidates would fail, and GridSearchCV would skip them."""

    def fit(self, fea: np.ndarray, labels: np.ndarray) -> "Logistic":
        estimator = LogisticRegression(**self.get_params())
        self.fitted_ = (OneVsRestClassifier(estimator) if self.solver == "liblinear" else estimator).fit(fea, labels)
        return self

    def predict(self, fea: np.ndarray) -> np.ndarray:
        return self.fitted_.predict(fea)


MODELS = {
    "logistic_regression": Logistic,
    "svm": SVC,
    "random_forest": RandomForestClassifier,
    "gradient_boosting": GradientBoostingClassifier,
}

if __name__ == "__main__":
    directory = Path(sys.argv[1], "emoji-hero-vr-db-sfea-as-csv")
    train, validation = (
        pd.read_csv(directory / f"{name}_set.csv").sort_values("file_id") for name in ("training", "validation")
    )
    both = pd.concat([train, validation])
    fea = both.iloc[:, 2:-1].to_numpy(np.float32).astype(float)
    fea = StandardScaler().fit(fea[: len(train)]).transform(fea)
    split = PredefinedSplit([-1] * len(train) + [0] * len(validation))
    weights = np.r_[compute_sample_weight("balanced", train["Label"]), np.ones(len(validation))]
    winners = {}
    for name, grid in yaml.safe_load(Path(sys.argv[2]).read_bytes()).items():
        searches = []
        for weighting in grid.pop("class_weight") if name == "gradient_boosting" else [None]:
            search = GridSearchCV(MODELS[name](random_state=42), grid, cv=split, n_jobs=-1, refit=False)
            searches.append(search.fit(fea, both["Label"], **({"sample_weight": weights} if weighting else {})))
        winners[name] = max(searches, key=lambda search: search.best_score_).best_params_
    Path(sys.argv[3]).write_text(json.dumps(winners))
