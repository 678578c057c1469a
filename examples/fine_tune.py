"""Fine-tune a pretrained ResNet-18 with a new head and a frozen body, to tell trousers, sneakers and bags apart."""

import tempfile

import numpy as np

import minidl as md
from minidl import data, models, training

clothes = data.load().training  # for your own images, give `fit` their folder instead
rows = np.flatnonzero(np.isin(clothes.labels, (1, 7, 8)))[:96]
names = [clothes.class_names[label] for label in clothes.labels[rows]]
dataset = data.load((clothes.images[rows[:64]], names[:64]), held_out=(clothes.images[rows[64:]], names[64:]))

md.seed(0)
model = models.resnet18(classes=3, pretrained="timm/resnet18.a1_in1k")  # not 1,000 classes, so the head is new
model.freeze().fc.unfreeze()  # the body keeps its weights and its batch statistics, and needs no backward pass
before = model.state_dict()

with tempfile.TemporaryDirectory() as folder:
    classifier = training.fit(dataset, model, out=folder, image_size=32, epochs=3, batch_size=16, device=md.device())

changes = [np.abs(x - before[name]).max() for name, x in model.state_dict().items() if not name.startswith("fc.")]
print(f"largest change in the body: {max(changes)}")
print(f"accuracy: {classifier.evaluate(dataset).accuracy:.3f}")
