"""How each kind of input reaches a model: tables, images, and other arrays."""

from minidl.data.dataset import Samples
from minidl.layers import Layer
from minidl.training.preparations.arrays import Arrays
from minidl.training.preparations.base import Preparation
from minidl.training.preparations.images import Images
from minidl.training.preparations.table import Table
from minidl.training.recipe import Recipe

__all__ = ["AnyPreparation", "Arrays", "Images", "Preparation", "Table", "kind_for"]

AnyPreparation = Table | Images | Arrays


def kind_for(training: Samples, recipe: Recipe, model: Layer | None) -> type[AnyPreparation]:
    """Return the kind of preparation that suits the samples and, if the user has given one, the model."""
    if len(training.inputs.shape) == 2:
        return Arrays if training.records is None else Table
    return Arrays if Arrays.are_signals(training, recipe, model) else Images
