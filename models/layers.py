"""Single convs of every kind, to find a kind that loses to a peer or gets the wrong schedule."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Conv:
    inputs: int
    outputs: int
    size: tuple[int, ...]
    taps: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    is_transposed: bool = False

    def build(self) -> nn.Module:
        kinds = (nn.ConvTranspose2d, nn.ConvTranspose3d) if self.is_transposed else (nn.Conv2d, nn.Conv3d)
        padding = (self.taps - 1) // 2 * self.dilation
        shape = (self.inputs, self.outputs, self.taps, self.stride, padding)
        return kinds[len(self.size) - 2](*shape, dilation=self.dilation, groups=self.groups)


LARGE, MIDDLE, SMALL = (48, 48, 48), (24, 24, 24), (4, 7, 7)

CONVS = {
    "conv128": Conv(128, 128, (28, 28)),
    "conv3d_16": Conv(16, 16, LARGE),
    "conv3d_32": Conv(32, 32, LARGE),
    "conv3d_odd": Conv(21, 43, MIDDLE),
    "conv3d_deep": Conv(512, 512, SMALL),
    "conv3d_five": Conv(32, 32, MIDDLE, taps=5),
    "conv3d_dilated": Conv(32, 32, MIDDLE, dilation=2),
    "conv3d_strided": Conv(32, 64, LARGE, stride=2),
    "conv3d_first": Conv(1, 32, LARGE),
    "conv3d_stem": Conv(1, 64, LARGE, taps=7, stride=2),
    "conv3d_head": Conv(32, 3, LARGE),
    "conv3d_pointwise": Conv(64, 256, MIDDLE, taps=1),
    "conv3d_classes": Conv(32, 14, LARGE, taps=1),
    "conv3d_pointwise_strided": Conv(256, 512, MIDDLE, taps=1, stride=2),
    "conv3d_groups_of_4": Conv(128, 128, MIDDLE, groups=32),
    "conv3d_groups_of_24": Conv(96, 96, MIDDLE, groups=4),
    "conv3d_groups_widening": Conv(48, 96, MIDDLE, groups=8),
    "conv3d_depthwise": Conv(54, 54, LARGE, groups=54),
    "conv3d_depthwise_seven": Conv(24, 24, LARGE, taps=7, groups=24),
    "conv3d_depthwise_strided": Conv(48, 48, LARGE, stride=2, groups=48),
    "conv3d_depthwise_dilated": Conv(64, 64, MIDDLE, dilation=3, groups=64),
    "conv3d_depthwise_doubling": Conv(32, 64, MIDDLE, groups=32),
    "up3d_two": Conv(64, 32, MIDDLE, taps=2, stride=2, is_transposed=True),
    "up3d_three": Conv(64, 32, MIDDLE, stride=2, is_transposed=True),
    "up3d_four": Conv(64, 32, MIDDLE, taps=4, stride=2, is_transposed=True),
    "up3d_grouped": Conv(64, 32, MIDDLE, taps=4, stride=2, groups=8, is_transposed=True),
    "up3d_depthwise": Conv(48, 48, MIDDLE, taps=5, stride=2, groups=48, is_transposed=True),
    "conv2d_strided": Conv(128, 128, (56, 56), stride=2),
    "conv2d_depthwise": Conv(144, 144, (56, 56), groups=144),
    "conv2d_groups_of_8": Conv(256, 256, (28, 28), groups=32),
    "up2d_depthwise": Conv(64, 64, (64, 64), taps=4, stride=2, groups=64, is_transposed=True),
}
