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
    def __init__(self, inputs, width, stride, bottleneck, groups=1):
        super().__init__()
        self.bottleneck, self.outputs = bottleneck, 4 * width if bottleneck else width
        width *= 2 if groups > 1 else 1
        self.conv1, self.bn1 = normed(inputs, width, 1) if bottleneck else normed(inputs, width, 3, stride)
        self.conv2, self.bn2 = normed(width, width, 3, stride if bottleneck else 1, groups)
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


def resnet(channels, classes, depths, bottleneck=False, small_images=False, groups=1):
    conv1, bn1 = normed(channels, 64, 3) if small_images else normed(channels, 64, 7, 2)
    model = named(conv1=conv1, bn1=bn1, act1=nn.ReLU(inplace=True))
    if not small_images:
        model.maxpool = nn.MaxPool2d(3, 2, 1)
    channels = 64
    for stage, depth in enumerate(depths):
        blocks = nn.Sequential()
        for number in range(depth):
            blocks.append(ResidualBlock(channels, 64 << stage, 2 if stage and not number else 1, bottleneck, groups))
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


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))
        self.conv_dw, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width, 1e-6)
        self.mlp = named(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))

    def forward(self, x):
        pixels = self.mlp(self.norm(self.conv_dw(x).permute(0, 2, 3, 1)))
        return x + (pixels * self.gamma).to(x.dtype).permute(0, 3, 1, 2)


def convnext_tiny(channels, classes):
    stages = nn.Sequential()
    for width, depth in ((96, 3), (192, 3), (384, 9), (768, 3)):
        halving = (ChannelNorm(width // 2, 1e-6), nn.Conv2d(width // 2, width, 2, 2)) if stages else ()
        blocks = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(depth)))
        stages.append(named(downsample=nn.Sequential(*halving), blocks=blocks))
    head = named(global_pool=GlobalAveragePooling(), norm=nn.LayerNorm(768, 1e-6), fc=nn.Linear(768, classes))
    return named(stem=nn.Sequential(nn.Conv2d(channels, 96, 4, 4), ChannelNorm(96, 1e-6)), stages=stages, head=head)


def norm_first(inputs, outputs, kernel_size, suffix=""):
    layers = {"norm": nn.BatchNorm2d(inputs), "relu": nn.ReLU(inplace=True), "conv": conv(inputs, outputs, kernel_size)}
    return {name + suffix: layer for name, layer in layers.items()}


class DenseBlock(nn.ModuleDict):
    def __init__(self, inputs, depth):
        super().__init__()
        for n in range(depth):
            self[f"denselayer{n + 1}"] = named(
                **norm_first(inputs + 32 * n, 128, 1, "1"), **norm_first(128, 32, 3, "2")
            )

    def forward(self, x):
        features = [x]
        for layer in self.values():
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet121(channels, classes):
    (conv0, norm0), width = normed(channels, 64, 7, 2), 64
    features = named(conv0=conv0, norm0=norm0, relu0=nn.ReLU(inplace=True), pool0=nn.MaxPool2d(3, 2, 1))
    for number, depth in enumerate((6, 12, 24, 16), 1):
        features.add_module(f"denseblock{number}", DenseBlock(width, depth))
        width += 32 * depth
        if number < 4:
            features.add_module(f"transition{number}", named(**norm_first(width, width // 2, 1), pool=nn.AvgPool2d(2)))
            width //= 2
    features.norm5, features.relu5 = nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    return named(features=features, global_pool=GlobalAveragePooling(), classifier=nn.Linear(width, classes))


class SqueezeExcite(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.conv_reduce, self.conv_expand = nn.Conv2d(width, hidden, 1), nn.Conv2d(hidden, width, 1)

    def forward(self, x):
        return x * self.conv_expand(F.silu(self.conv_reduce(x.mean((2, 3), keepdim=True)))).sigmoid()


class ExcitedResidual(nn.Module):
    def __init__(self, inputs, outputs, kernel_size, stride):
        super().__init__()
        wide = 6 * inputs
        self.conv_pw, self.bn1 = normed(inputs, wide, 1)
        self.conv_dw, self.bn2 = normed(wide, wide, kernel_size, stride, wide)
        self.se = SqueezeExcite(wide, inputs // 4)
        self.conv_pwl, self.bn3 = normed(wide, outputs, 1)
        self.residual = inputs == outputs and stride == 1

    def forward(self, x):
        y = F.silu(self.bn2(self.conv_dw(F.silu(self.bn1(self.conv_pw(x))))))
        y = self.bn3(self.conv_pwl(self.se(y)))
        return x + y if self.residual else y


def efficientnet_b0(channels, classes):
    (conv_dw, bn1), (conv_pw, bn2), width = normed(32, 32, 3, groups=32), normed(32, 16, 1), 16
    first = named(conv_dw=conv_dw, bn1=bn1, act=nn.SiLU(), se=SqueezeExcite(32, 8), conv_pw=conv_pw, bn2=bn2)
    blocks = nn.Sequential(nn.Sequential(first))
    stages = (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2), (320, 1, 3, 1)
    for outputs, count, kernel_size, stride in stages:
        later = (ExcitedResidual(outputs, outputs, kernel_size, 1) for _ in range(1, count))
        blocks.append(nn.Sequential(ExcitedResidual(width, outputs, kernel_size, stride), *later))
        width = outputs
    (conv_stem, bn1), (conv_head, bn2) = normed(channels, 32, 3, 2), normed(width, 1280, 1)
    body = {"conv_stem": conv_stem, "bn1": bn1, "act1": nn.SiLU(), "blocks": blocks, "conv_head": conv_head, "bn2": bn2}
    return named(**body, act2=nn.SiLU(), global_pool=GlobalAveragePooling(), classifier=nn.Linear(1280, classes))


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


class UNet(nn.Module):
    def __init__(self, channels, classes, axes=2, widths=(32, 64, 128, 256)):
        super().__init__()
        kinds = ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")
        convolution, transposed, norm, pool = (getattr(nn, f"{kind}{axes}d") for kind in kinds)

        def unit(inputs, width):
            return convolution(inputs, width, 3, padding=1, bias=False), norm(width), nn.ReLU(inplace=True)

        def double_convolution(inputs, width):
            return nn.Sequential(*unit(inputs, width), *unit(width, width))

        self.down = nn.ModuleList(double_convolution(*pair) for pair in pairwise((channels, *widths)))
        self.enlarge = nn.ModuleList(transposed(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(double_convolution(2 * width, width) for width in widths[-2::-1])
        self.pool, self.head = pool(2), convolution(widths[0], classes, 1)

    def forward(self, x):
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = self.pool(skipped[-1])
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
    "convnext_tiny": convnext_tiny,
    "densenet121": densenet121,
    "efficientnet_b0": efficientnet_b0,
    "resnext50": lambda channels, classes: resnet(channels, classes, (3, 4, 6, 3), bottleneck=True, groups=32),
    "custom": custom,
    "lstm": NextCharacters,
}


def twin_of(model, row):
    """The row's model in PyTorch, with the weights, statistics and mode of minidl's `model`."""
    if row.is_transformer:
        twin = torch_transformers.MODELS[row.model](row.size, row.classes)
    elif row.model == "unet":
        twin = UNet(row.channels, row.classes, row.axes)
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
