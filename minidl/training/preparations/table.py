"""The rows of a table."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.data.dataset import FEATURE_ROLES, Column, Samples
from minidl.data.table.rows import UNKNOWN, Rows
from minidl.ir.dtypes import FLOAT32, UINT8
from minidl.layers import Layer
from minidl.optim import Adam, OneCycle, Optimizer
from minidl.support.errors import ArgumentError
from minidl.support.text import listed
from minidl.training.networks.tabular import MEMBERS, TableNetwork
from minidl.training.preparations.arrays import ADAM_LR, FEWEST_TO_VALIDATE
from minidl.training.preparations.base import Preparation, of_another_kind
from minidl.training.preparations.table_encoding import Encoder, Feature, fitted_category, fitted_number
from minidl.training.recipe import Recipe, batch_size_for, epochs_for
from minidl.training.tasks import Loss

LR, GATES_FASTER = 0.015, 5
MOST_RAMPS, RAMPS_IN_ALL = 32, 2048
MOST_CATEGORIES, CATEGORIES_IN_ALL = 1024, 4096  # These many get an input: of one column, and of all.


class Table(Preparation, frozen=True, tag="table"):
    """A sample has one number for each feature: a quantity as it stands, a category's code, or NaN for a gap."""

    features: tuple[Feature, ...] = ()
    rows: int = 0  # This counts the training rows. It is 0 in a run of the first release, which keeps to SGD.
    quantities: bool = False  # This is true for a regression.

    def __post_init__(self) -> None:
        if self.shape != (len(self.features),):
            raise ValueError("its shape and its features do not fit each other")

    @classmethod
    def default_model(cls, recipe: Recipe, training: Samples) -> str:
        return "tabular"

    @classmethod
    def fitted(cls, training: Samples, recipe: Recipe, model: Layer) -> Self:
        recipe.require_no_image_flags()
        records, count = training.records, len(training)
        assert isinstance(records, Rows)
        roles = [column.role for column in records.features]
        categorical = roles.count("category")
        # More rows can place more knots. Any other network gets just one input for a number.
        ramps = min(max(int(math.sqrt(count) / 2.5), 4), MOST_RAMPS, RAMPS_IN_ALL // (len(roles) - categorical + 1))
        ramps *= isinstance(model, TableNetwork) and ramps > 1
        most = min(MOST_CATEGORIES, max(CATEGORIES_IN_ALL // max(categorical, 1), 16))
        features = tuple(
            fitted_category(column.name, records.values[records.positions, n], records.categories[n], most)
            if column.role == "category"
            else fitted_number(column.name, column.role, training.images[:, n], ramps)
            for n, column in enumerate(records.features)
        )
        return cls((len(features),), features, count, training.task == "regression")

    def with_defaults(self, recipe: Recipe, training: Samples, model: Layer) -> Recipe:
        """The default network is kept from overfitting by its penalty. Any other needs its epoch chosen."""
        count, is_default = len(training), isinstance(model, TableNetwork)
        largest = 128 if count < 20_000 else 256 if count < 200_000 else 512
        batch_size = recipe.batch_size or batch_size_for(2 * count, largest)
        steps = max(int(12 * math.sqrt(count)), 300) if is_default else 1000
        return recipe.completed(
            batch_size=batch_size,
            epochs=epochs_for(count, batch_size, fewest=10, steps=steps, most=100),
            lr=LR if is_default else ADAM_LR,
            validate=not is_default and count >= FEWEST_TO_VALIDATE,
        )

    def optimizer(self, model: Layer, recipe: Recipe, steps_per_epoch: int) -> Optimizer:
        if not (self.rows and isinstance(model, TableNetwork)):
            return recipe.optimizer(model.parameters(), steps_per_epoch, adam=self.rows > 0)
        assert recipe.lr and recipe.epochs
        steps = recipe.epochs * steps_per_epoch
        rate, faster = (OneCycle(recipe.lr * factor, steps, pct_start=0.1) for factor in (1, GATES_FASTER))
        others = [variable for variable in model.parameters() if variable is not model.gates]
        groups: list[dict[str, Any]] = [{"params": others}, {"params": [model.gates], "lr": faster}]
        return Adam(groups, rate, betas=(0.9, 0.99))

    def network(self, model: Layer) -> Layer:
        encoder = Encoder(self.features, bounded=isinstance(model, TableNetwork))
        if isinstance(model, TableNetwork):
            model.groups = encoder.groups
        return _Encoded(encoder, model)

    def training_loss(
        self, network: Layer, inputs: Tensor, labels: Tensor, draws: Tensor, loss: Loss, recipe: Recipe
    ) -> Tensor:
        assert isinstance(network, _Encoded)
        if not isinstance(model := network.model, TableNetwork):
            return loss(network(inputs), labels)
        outputs = network(inputs, each=True)
        error = loss(outputs.reshape(-1, model.outputs), ops.concatenate([labels] * MEMBERS, 0))
        # As in the square-root lasso, the penalty shrinks with the root of the rows and grows with the noise.
        noise = 2 * ops.sqrt(ops.abs(ops.stop_gradient(error))) if self.quantities else 1
        penalty = model.penalty() * noise / math.sqrt(self.rows)
        return error + (penalty - ops.stop_gradient(penalty))  # It steers the weights, but is not reported.

    def conformed(self, samples: Samples) -> Samples:
        inputs, records = samples.inputs, samples.records
        if inputs.dtype == UINT8 or inputs.shape[1:] != self.shape:
            columns = listed([feature.name for feature in self.features])
            raise of_another_kind(samples, f"floats of shape {self.shape}", f"a table with the columns {columns}")
        if isinstance(records, Rows):
            self._require_roles(records.features)
        if not (categorical := [n for n, feature in enumerate(self.features) if feature.role == "category"]):
            return samples
        values = np.array(inputs, FLOAT32)
        for n in categorical:
            if isinstance(records, Rows):
                values[:, n] = records.codes(n, self.features[n].vocabulary)
            else:
                values[~(np.isin(values[:, n], self.features[n].codes) | np.isnan(values[:, n])), n] = UNKNOWN
        return replace(samples, inputs=values)

    def _require_roles(self, columns: Sequence[Column]) -> None:
        for feature, column in zip(self.features, columns, strict=True):
            if (feature.role == "category") != (column.role == "category"):
                raise ArgumentError(
                    f"the model takes {feature.name!r} for a {feature.role}, but the data set has it as a "
                    f"{column.role}. Give the file's path instead, so that it is read as the training data was."
                )

    def faults(self, samples: Samples) -> dict[int, str]:
        """NaN is a gap, which the model allows for. Only an array can hold an infinity."""
        if not isinstance(inputs := samples.inputs, np.ndarray):
            return {}
        rows = np.flatnonzero(np.isinf(inputs).reshape(len(inputs), -1).any(1))
        return dict.fromkeys(rows.tolist(), "it has an infinity. Put NaN for a gap")

    def remarks(self, samples: Samples) -> list[str]:
        values, records, found = self.conformed(samples).images, samples.records, defaultdict[int, list[str]](list)
        if isinstance(records, Rows) and records.remarks:
            for row in np.flatnonzero(np.isin(records.positions, list(records.remarks))).tolist():
                found[row].append(records.remarks[int(records.positions[row])])
        for row in np.flatnonzero(np.isnan(values).all(1)).tolist():
            found[row].append("every feature is missing")
        for feature, column in zip(self.features, values.T, strict=True):
            if feature.role != "category":
                odd, remark = feature.is_far_from(column), f"{feature.name} is far outside the training range"
            else:  # Where many training rows had a rare category too, the model is used to them.
                odd = (column == UNKNOWN) & (sum(feature.shares) + feature.missing > 0.95)
                remark = f"{feature.name} has a category that the model does not know"
            for row in np.flatnonzero(odd).tolist():
                found[row].append(remark)
        return ["; ".join(found[row][:5]) if row in found else "" for row in range(len(samples))]

    def describe(self) -> str:
        return f"rows of {self.shape[0]:,} features"

    def explanation(self) -> str:
        roles = {feature.role for feature in self.features}
        forms = {
            "number": "numbers as they stand",
            "category": f"a category as its code in `categories`, or {UNKNOWN} for any other",
            "boolean": "1 for true and 0 for false",
            "date": "dates in days since 1970",
        }
        written = "; ".join(forms[role] for role in FEATURE_ROLES if role in roles)
        return f"float32 (batch, {self.shape[0]}), the metadata's `columns` in order: {written}; NaN for a gap"

    def metadata(self) -> dict[str, str]:
        features = self.features
        return {
            "columns": json.dumps([feature.name for feature in features]),
            "roles": json.dumps([feature.role for feature in features]),
            "categories": json.dumps({each.name: each.vocabulary for each in features if each.role == "category"}),
        }


class _Encoded(Layer):
    def __init__(self, encoder: Encoder, model: Layer) -> None:
        super().__init__()
        self.encoder, self.model = encoder, model

    def forward(self, x: Tensor, **options: Any) -> Any:
        return self.model(self.encoder(x), **options)
