"""`minidl train` on tables, with no flag but --label, beside scikit-learn's HistGradientBoosting with its defaults.

Both get the same columns, and for each seed the same training and held-out rows. The score is the accuracy, or R².
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import minidl as md
from benchmarks.houses import write_houses

MOST_CATEGORIES = 255  # scikit-learn takes the codes of a column with more for numbers.


def boosting_score(dataset, seed):
    training, held_out = dataset.training, dataset.held_out
    categorical = [0 < len(categories) <= MOST_CATEGORIES for categories in training.records.categories]
    kind = HistGradientBoostingRegressor if training.task == "regression" else HistGradientBoostingClassifier
    model = kind(categorical_features=categorical, random_state=seed).fit(training.inputs, training.labels)
    return model.score(held_out.inputs, held_out.labels)


def minidl_score(dataset, seed):
    with tempfile.TemporaryDirectory() as folder:
        evaluation = md.training.fit(dataset, out=Path(folder, "run"), seed=seed, verbose=False).evaluate(dataset)
    return evaluation.metrics["r2" if dataset.training.task == "regression" else "accuracy"]


def compare(path, label, seeds):
    """Return a row of the table of results."""
    scores = []
    for seed in range(seeds):
        dataset = md.data.load(path, label=label, seed=seed)
        scores.append((minidl_score(dataset, seed), boosting_score(dataset, seed)))
    ours, theirs = np.transpose(scores)
    shape = f"{len(dataset.training) + len(dataset.held_out):,} × {len(dataset.columns)}"
    metric = "R²" if dataset.training.task == "regression" else "accuracy"
    difference = f"{(ours - theirs).mean():+.3f} ± {(ours - theirs).std(ddof=1) / seeds**0.5:.3f}"
    return f"| {Path(path).stem} | {shape} | {metric} | {ours.mean():.3f} | {theirs.mean():.3f} | {difference} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="PATH:LABEL", help="a table, and the column to predict")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    print("| Table | Rows × features | Score | minidl | HistGradientBoosting | Difference |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        made = (write_houses(Path(folder, "houses.csv")), "price")
        for path, label in [*(table.rsplit(":", 1) for table in given.tables), made]:
            print(compare(path, label, given.seeds), flush=True)


if __name__ == "__main__":
    main()
