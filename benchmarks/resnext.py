"""ResNeXt-50, 32×4d: ResNet-50 with 3×3 convolutions that are twice as wide, and in 32 groups."""

from minidl.models.backbone import HeConvolution
from minidl.models.resnet import Bottleneck, ResNet

GROUPS = 32


class GroupedBottleneck(Bottleneck):
    def __init__(self, in_channels, width, stride):
        super().__init__(in_channels, width, stride)
        self.conv1, self.conv2 = HeConvolution(2 * width, 1), HeConvolution(2 * width, 3, stride, GROUPS)


def resnext50(classes=1000):
    return ResNet(GroupedBottleneck, (3, 4, 6, 3), classes)
