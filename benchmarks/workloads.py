"""The work that is timed, and minidl's way of doing it. Importing this loads no other framework.

step, inputs = workloads.build(workloads.ROWS["resnet50"], "cuda")
print(step.explain(*inputs, profile=True))
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import minidl as md
from benchmarks import transformer_models
from benchmarks.custom import custom
from benchmarks.resnext import resnext50
from examples.char_lstm import CharLSTM
from examples.unet import UNet

# A rate low enough that no loss overflows on one batch repeated: NaNs would draw less power, and so run faster.
LR, MOMENTUM, WEIGHT_DECAY = 0.01, 0.9, 5e-4
ADAMW_LR, ADAMW_WEIGHT_DECAY = 1e-4, 0.01  # for the transformers
NEWER = ("convnext_tiny", "densenet121", "efficientnet_b0")
MODELS = {name: getattr(md.models, name) for name in md.models.NETWORKS if name not in NEWER} | {"custom": custom}


class NextCharacters(CharLSTM):
    def forward(self, characters):
        logits, _ = super().forward(characters)
        return logits.reshape(characters.size, -1)


OTHER_MODELS = {"unet": UNet, "lstm": NextCharacters, "resnext50": resnext50}  # These have no twin in JAX.
OTHER_MODELS |= {name: getattr(md.models, name) for name in NEWER}


class Row(NamedTuple):
    title: str
    model: str
    batch: int
    size: int  # the height and the width of the images, or the length of the texts
    target: float | None  # minidl's speed-up over the fastest peer; None where it is only reported
    training: bool = True
    channels: int = 3
    classes: int = 1000
    axes: int = 2  # 3 for volumes

    @property
    def reads_text(self):
        return self.model in ("lstm", "gpt2", "small_gpt", "llama")

    @property
    def is_transformer(self):
        return self.model in transformer_models.MODELS

    @property
    def shape(self):
        return (self.batch, self.size) if self.reads_text else (self.batch, self.channels, *[self.size] * self.axes)

    def tiny(self):
        """The same model on very little data, to check the code where there is no GPU."""
        return self._replace(batch=min(self.batch, 4), size=min(self.size, 32 + self.size % 2))


ROWS = {
    "resnet50": Row("ResNet-50 training", "resnet50", 256, 224, 1.55),
    "resnet18": Row("ResNet-18 training", "resnet18", 256, 224, 1.6),
    "resnet18_32px": Row("32-pixel ResNet-18 training", "resnet18_32px", 512, 32, 1.3, classes=10),
    "mobilenet_v2": Row("MobileNetV2 training", "mobilenet_v2", 256, 224, 1.8),
    "convnext_tiny": Row("ConvNeXt-T training", "convnext_tiny", 128, 224, 1.3),
    "densenet121": Row("DenseNet-121 training", "densenet121", 128, 224, 1.3),
    "efficientnet_b0": Row("EfficientNet-B0 training", "efficientnet_b0", 128, 224, 1.8),
    "resnext50": Row("ResNeXt-50 training", "resnext50", 128, 224, 1.45),
    "small_cnn": Row("Small CNN training", "small_cnn", 128, 28, 1.5, channels=1, classes=10),
    "custom": Row("A user's network, training", "custom", 256, 113, 1.0, classes=100),
    "unet": Row("U-Net training", "unet", 32, 256, 1.0, classes=8),
    "unet3d": Row("3-D U-Net training", "unet", 4, 96, 1.2, channels=1, classes=8, axes=3),
    "lstm": Row("Character LSTM training", "lstm", 64, 64, 1.0, classes=96),
    "vit": Row("ViT-B/16 training", "vit", 128, 224, 1.2),
    "gpt2": Row("GPT-2 small training", "gpt2", 8, 1024, 1.15, classes=50304),
    "llama": Row("Llama-style 135M training", "llama", 4, 2048, 1.1, classes=49152),
    "inference_256": Row("ResNet-50 inference", "resnet50", 256, 224, 1.3, training=False),
    "inference_1": Row("ResNet-50 inference", "resnet50", 1, 224, 1.05, training=False),
}


def batch_for(row, seed=0):
    """Normal images in bf16, channels-last in memory, or texts; and labels. Every contestant gets these."""
    generator = np.random.default_rng(seed)
    if row.reads_text:
        return generator.integers(row.classes, size=row.shape), generator.integers(row.classes, size=np.prod(row.shape))
    # Repeating a prime number of values is far quicker than drawing them all, and still no two images are alike.
    values = generator.standard_normal(1_000_003, np.float32).astype(ml_dtypes.bfloat16).view(np.uint16)
    images = np.resize(values, (row.batch, *row.shape[2:], row.channels)).view(ml_dtypes.bfloat16)
    labels = generator.integers(row.classes, size=images.shape[:-1] if row.model == "unet" else row.batch)
    return np.moveaxis(images, -1, 1), labels


def model_for(row, device):
    md.seed(0)
    model = (MODELS | OTHER_MODELS | transformer_models.MODELS)[row.model](row.classes).to_device(device)
    model.setup(row.shape[1:], dtype="int64" if row.reads_text else "float32")
    return model if row.training else model.eval()


def optimizer_for(row, model):
    if row.is_transformer:
        return md.optim.AdamW(model.parameters(), ADAMW_LR, weight_decay=ADAMW_WEIGHT_DECAY)
    return md.optim.SGD(model.parameters(), LR, MOMENTUM, WEIGHT_DECAY)


def build(row, device="cuda", precision="bf16", model=None, wrap=lambda optimizer: optimizer):
    """minidl's compiled step and its inputs on the device. `step(*inputs)` gives the loss, or in inference logits."""
    model = model_for(row, device) if model is None else model
    images, labels = (md.tensor(array, device) for array in batch_for(row))
    images = images.astype("float32") if precision == "fp32" and not row.reads_text else images
    optimizer = wrap(optimizer_for(row, model)) if row.training else None

    def train(images, labels):
        with md.settings(precision=precision):
            with md.Tape() as tape:
                loss = md.ops.cross_entropy(model(images), labels)
            optimizer.step(tape.gradients(loss))
            return loss

    def infer(images):
        with md.settings(precision=precision):
            return model(images)

    return (md.compile(train), (images, labels)) if row.training else (md.compile(infer), (images,))
