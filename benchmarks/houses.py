"""A made table of house sales, with columns of every kind, gaps, and a skewed price."""

import csv
from pathlib import Path

import numpy as np


def write_houses(path: Path, rows: int = 2000, columns: int = 80, seed: int = 0) -> Path:
    """Write an identifier, `columns` features and a `price`.

    A quarter of the features move the price's logarithm: by slopes, steps, categories and two products. The others
    are noise. A third of the columns have gaps.
    """
    generator = np.random.default_rng(seed)
    table, effects = {"Id": np.arange(1, rows + 1).astype(str)}, []
    for n in range(columns):
        kind = ("size", "area", "rating", "type", "size", "has", "type", "built")[n % 8]
        effect = values = generator.normal(size=rows)
        if kind == "size":
            cells = np.round(values * 10 + 50, 1)
            effect = (values > 0.5) * 2.0 if n % 8 else values
        elif kind == "area":
            cells = np.round(np.exp(values + 6))
        elif kind == "rating":
            cells = np.clip(np.round(values * 2 + 5), 1, 10).astype(int)
        elif kind == "has":
            cells, effect = np.where(values > 0, "TRUE", "FALSE"), np.sign(values)
        elif kind == "built":
            cells = np.datetime64("1990-01-01") + (values * 4000).astype(int)
        else:
            count = int(generator.integers(3, 26))
            codes = generator.choice(count, rows, p=generator.dirichlet(np.ones(count)))
            cells, effect = (
                np.array([f"{code + 1}{'ABC'[code % 3]}" for code in range(count)])[codes],
                generator.normal(size=count)[codes],
            )
        gaps = generator.random(rows) < (generator.uniform(0.02, 0.3) if n % 3 == 2 else 0)
        table[f"{kind}_{n}"] = np.where(gaps, "NA" if n % 2 else "", cells.astype(str))
        if n < columns // 4:
            effects.append(effect - effect.mean())
    logarithm = sum(0.25 * 0.85**n * effect for n, effect in enumerate(effects))
    logarithm += 0.08 * effects[0] * (effects[1 % len(effects)] + effects[-1]) + generator.normal(0, 0.1, rows)
    table["price"] = np.round(np.exp(12 + logarithm)).astype(int).astype(str)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(table), *zip(*(cells.tolist() for cells in table.values()), strict=True)])
    return path
