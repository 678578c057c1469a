"""The size at which a model sees images, and how it is trained on them, where the user has not said."""

import math

import numpy as np

from minidl.data.dataset import Samples, batches
from minidl.data.image_files import PHOTOGRAPH, SMALL_SIDE, shapes_of
from minidl.data.images import LARGEST_SIDE, Fit
from minidl.ir.spec import Shape
from minidl.layers import Layer
from minidl.models.backbone import timm_config
from minidl.models.convnext import ConvNeXt
from minidl.models.encoders import VisionTransformer
from minidl.models.loading import is_transformer
from minidl.support.errors import ArgumentError
from minidl.training import networks
from minidl.training.preparations import fine_tuning
from minidl.training.recipe import LR, Recipe, batch_size_for, epochs_for

ADAM_LR = {"regression": 0.001, "multilabel": 0.001, "segmentation": 0.005}
ADAM_HEAD_LR = 0.01
CONVNEXT_LR = 0.0003
# For each model, the side of a square with as many pixels as it gets, and what the sides should be multiples of.
_SIDES = {"small_cnn": (SMALL_SIDE, 4), "resnet18_32px": (32, 4)}
_USUAL_SIDE, _SIDE_FOR_MASKS = (PHOTOGRAPH[1], 32), (256, 32)


def model_for(training: Samples, recipe: Recipe) -> str:
    if training.task == "segmentation":
        return "unet"
    if isinstance(recipe.pretrained, str) and is_transformer(recipe.pretrained):
        return networks.VIT
    if isinstance(recipe.pretrained, str) and (named := timm_config(recipe.pretrained).architecture):
        if named not in networks.PRETRAINED:
            raise ArgumentError(f"{recipe.pretrained} is a {named}. Choose one of {', '.join(networks.PRETRAINED)}.")
        return named
    size = recipe.image_size or (training.inputs.shape[2:] if training.files is None else (SMALL_SIDE,))
    return "resnet18" if recipe.pretrained or max(size) > SMALL_SIDE else "small_cnn"


def needs_adam(model: Layer) -> bool:
    """Return whether SGD cannot train a model. A new ConvNeXt has no batch norm to steady it, and diverges."""
    return isinstance(model, ConvNeXt) and model.input_statistics is None


def _are_large_files(training: Samples) -> bool:
    return training.files is not None and training.inputs.shape[2:] == PHOTOGRAPH[1:]


def fit_for(recipe: Recipe, model: Layer) -> Fit:
    """Return how an image of other proportions gets the model's. A ViT has learnt from stretched ones."""
    return "crop" if recipe.crop else "stretch" if isinstance(model, VisionTransformer) else "pad"


def size_for(training: Samples, recipe: Recipe, model: Layer) -> Shape:
    """Return (height, width), in the images' usual proportions unless the model takes only one size."""
    if isinstance(model, VisionTransformer):
        if recipe.image_size not in (None, size := model.input_shape[1:]):
            raise ArgumentError(f"this ViT takes only images of {size[0]}×{size[1]}. Leave the image size out.")
        return size
    own, pretrained = training.inputs.shape[2:], bool(getattr(model, "input_statistics", None))
    if recipe.image_size or not (pretrained or _are_large_files(training)):
        return recipe.image_size or tuple(max(side, getattr(model, "smallest_side", 1)) for side in own)
    if training.files is not None and (shapes := shapes_of(training.files)):
        by_proportions = sorted((shape[1:] for shape in shapes), key=lambda size: (size[0] / size[1], size))
        own = by_proportions[len(shapes) // 2]
    side, multiple = _SIDES.get(recipe.model or "", _USUAL_SIDE)
    if training.task == "segmentation":
        side, multiple = _SIDE_FOR_MASKS
        if math.prod(own) <= side**2 and max(own) <= LARGEST_SIDE:
            return own
    elif not pretrained and recipe.model not in networks.NAMES:  # A user's model may take only this size.
        return PHOTOGRAPH[1:]
    multiples = np.rint(np.array(own) * side / math.sqrt(math.prod(own)) / multiple).astype(int)
    return tuple((multiple * multiples.clip(2, LARGEST_SIDE // multiple)).tolist())


def with_defaults(recipe: Recipe, training: Samples, model: Layer, shape: Shape) -> Recipe:
    """Return the recipe with defaults for whatever the user left open."""
    pretrained, masks = bool(getattr(model, "input_statistics", None)), training.task == "segmentation"
    if (recipe.augment or recipe.mirror) and not masks and len(training.labels.shape) > 2:
        raise ArgumentError("these labels are no masks of classes, so augmentation cannot move them. Leave it out.")
    largest = 16 if masks else 32 if min(shape[1:]) > SMALL_SIDE or pretrained else 128
    batch_size = recipe.batch_size or batch_size_for(len(training), largest)
    # These are the fewest epochs, the steps to aim for, and the most epochs.
    if pretrained:
        length = (4, 200, 10)
    elif training.task in ADAM_LR:
        length = (10, 400, 60)
    else:
        length = (10, 300, 30) if shape[0] > 1 else (2, 80, 20)
    recipe = recipe.completed(
        image_size=shape[1:],
        epochs=epochs_for(len(training), batch_size, *length),
        batch_size=batch_size,
        # A quantity may well be a size or a place, which augmentation would change.
        augment=_are_large_files(training) and training.task in ("classification", "multilabel", "segmentation"),
        mirror=False,
        crop=False,
    )
    if fine_tuning.applies_to(model):
        steps = len(batches(len(training), batch_size))
        lr = ADAM_HEAD_LR if training.task in ADAM_LR else LR
        return recipe.completed(lr=lr, head_epochs=fine_tuning.head_epochs(recipe.epochs or 1, steps))
    if recipe.head_epochs is not None:
        raise ArgumentError("head epochs are for a pretrained model in which nothing is frozen. Leave them out.")
    if needs_adam(model):
        return recipe.completed(lr=CONVNEXT_LR)
    if training.task in ADAM_LR:
        return recipe.completed(lr=ADAM_LR[training.task])
    lr = LR * min(math.sqrt(batch_size / largest), 1)
    if recipe.model == "small_cnn":  # Its dense layer grows with the image, and the stable rate shrinks to match.
        lr = LR * min(batch_size / 128, 1) * min(32 * 32 / math.prod(shape[1:]), 1)
    return recipe.completed(lr=float(f"{lr:.2g}"))
