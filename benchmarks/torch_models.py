"""PyTorch twins of the benchmarked models. Their parameters have minidl's names, so weights pass between them."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks import torch_transformers


def conv(inputs, outputs, kernel_size, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)


def normed(inputs, outputs, kernel_size, stride=1, groups=1):
    return conv(inputs, outputs, kernel_size, stride, groups), nn.BatchNorm2d(outputs)


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


class GlobalAveragePooling(nn.Module):
    def forward(self, x):
        return F.adaptive_avg_pool2d(x, 1).flatten(1)


class ResidualBlock(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.bottleneck, self.outputs = bottleneck, 4 * width if bottleneck else width
        self.conv1, self.bn1 = normed(inputs, width, 1) if bottleneck else normed(inputs, width, 3, stride)
        self.conv2, self.bn2 = normed(width, width, 3, stride if bottleneck else 1)
        if bottleneck:
            self.conv3, self.bn3 = normed(width, self.outputs, 1)
        same = (inputs, stride) == (self.outputs, 1)
        self.downsample = nn.Identity() if same else nn.Sequential(*normed(inputs, self.outputs, 1, stride))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.bottleneck:
            y = self.bn3(self.conv3(y.relu_()))
        y += self.downsample(x)
        return y.relu_()


def resnet(channels, classes, depths, bottleneck=False, small_images=False):
    conv1, bn1 = normed(channels, 64, 3) if small_images else normed(channels, 64, 7, 2)
    model = named(conv1=conv1, bn1=bn1, act1=nn.ReLU(inplace=True))
    if not small_images:
        model.maxpool = nn.MaxPool2d(3, 2, 1)
    channels = 64
    for stage, depth in enumerate(depths):
        blocks = nn.Sequential()
        for number in range(depth):
            blocks.append(ResidualBlock(channels, 64 << stage, 2 if stage and not number else 1, bottleneck))
            channels = blocks[-1].outputs
        model.add_module(f"layer{stage + 1}", blocks)
    model.global_pool, model.fc = GlobalAveragePooling(), nn.Linear(channels, classes)
    return model


def with_relu6(*arguments):
    return nn.Sequential(*normed(*arguments), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        wide = inputs * expansion
        widen = [with_relu6(inputs, wide, 1)] if expansion > 1 else []
        self.conv = nn.Sequential(*widen, with_relu6(wide, wide, 3, stride, wide), *normed(wide, outputs, 1))
        self.residual = inputs == outputs and stride == 1

    def forward(self, x):
        return x + self.conv(x) if self.residual else self.conv(x)


def mobilenet_v2(channels, classes):
    widths = [32, 16, *[24] * 2, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320]
    blocks = [
        InvertedResidual(widths[n], widths[n + 1], 2 if n in (1, 3, 6, 13) else 1, 6 if n else 1) for n in range(17)
    ]
    return named(
        features=nn.Sequential(with_relu6(channels, 32, 3, 2), *blocks, with_relu6(320, 1280, 1)),
        pool=GlobalAveragePooling(),
        classifier=nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes)),
    )


def small_cnn(channels, classes):
    """For images of 28 pixels."""
    return nn.Sequential(
        *(*normed(channels, 32, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(*normed(32, 64, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, classes)),
    )


def unit(inputs, width, kernel_size, stride=1):
    return named(conv=conv(inputs, width, kernel_size, stride), norm=nn.BatchNorm2d(width), act=nn.SiLU())


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = unit(width, width, 3)
        self.squeeze, self.excite = nn.Linear(width, width // 4), nn.Linear(width // 4, width)
        self.merge = unit(2 * width, width, 1)

    def forward(self, x):
        y = self.branch(x)
        gate = self.excite(F.silu(self.squeeze(y.mean((2, 3))))).sigmoid()
        return self.merge(torch.cat([x, y * gate[:, :, None, None]], 1))


def custom(channels, classes):
    widths = ((channels, 40), (40, 72), (72, 72))
    stages = [layer for inputs, width in widths for layer in (unit(inputs, width, 3, 2), GatedBlock(width))]
    return nn.Sequential(*stages, GlobalAveragePooling(), nn.Linear(72, classes))


def double_convolution(inputs, width):
    first, second = normed(inputs, width, 3), normed(width, width, 3)
    return nn.Sequential(*first, nn.ReLU(inplace=True), *second, nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self, channels, classes, widths=(32, 64, 128, 256)):
        super().__init__()
        self.down = nn.ModuleList(double_convolution(*pair) for pair in pairwise((channels, *widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(double_convolution(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = F.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), enlarge(x)], 1))
        return self.head(x)


class NextCharacters(nn.Module):
    def __init__(self, channels, classes, width=256):
        super().__init__()
        self.embedding, self.head = nn.Embedding(classes, width), nn.Linear(width, classes)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)

    def forward(self, characters):
        return self.head(self.lstm(self.embedding(characters))[0]).flatten(0, 1)


MODELS = {
    "small_cnn": small_cnn,
    "resnet18_32px": lambda channels, classes: resnet(channels, classes, (2, 2, 2, 2), small_images=True),
    "resnet18": lambda channels, classes: resnet(channels, classes, (2, 2, 2, 2)),
    "resnet50": lambda channels, classes: resnet(channels, classes, (3, 4, 6, 3), bottleneck=True),
    "mobilenet_v2": mobilenet_v2,
    "custom": custom,
    "unet": UNet,
    "lstm": NextCharacters,
}


def twin_of(model, row):
    """The row's model in PyTorch, with the weights, statistics and mode of minidl's `model`."""
    if row.is_transformer:
        twin = torch_transformers.MODELS[row.model](row.size, row.classes)
    else:
        twin = MODELS[row.model](row.channels, row.classes)
    twin.load_state_dict({name: torch.from_numpy(array) for name, array in model.state_dict().items()})
    return twin.train(model.training)


def fold_norms(model):
    """Fold each batch norm of a model in eval mode into the convolution before it."""
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (name, child), (next_name, following) in pairwise(children):
            if isinstance(child, nn.Conv2d) and isinstance(following, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(child, following))
                setattr(parent, next_name, nn.Identity())
    return model
