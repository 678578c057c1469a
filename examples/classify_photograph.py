"""Classify a photograph with a pretrained ResNet-18: `python classify_photograph.py [IMAGE]`.

With no image it takes the cat that comes with `scikit-image`, which must then be installed. It downloads 47 MB once.
"""

import sys
from importlib import resources

import numpy as np

import minidl as md
from minidl import data, models, ops

path = sys.argv[1] if len(sys.argv) > 1 else resources.files("skimage") / "data" / "chelsea.png"

model = models.resnet18(pretrained="timm/resnet18.a1_in1k").to_device(md.device()).eval()
mean, std = np.float32(model.input_statistics)[:, :, None, None]
image = (data.read_image(path, size=224) - mean) / std

probabilities = ops.softmax(model(image[None])).numpy()[0]
for number in probabilities.argsort()[::-1][:5]:  # ImageNet's class numbers: 281 to 285 are cats
    print(f"class {number}: {probabilities[number]:.1%}")
