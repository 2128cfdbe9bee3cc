"""The networks that export.py knows, each with its usual input shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import volumetric
from layers import CONVS
from torch import Tensor, nn
from torchvision import models


def conv_norm_relu_3d(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU()
    )


def classifier_head_3d(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(channels, classes))


class ResidualBlock3d(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            conv_norm_relu_3d(channels, channels),
            nn.Conv3d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm3d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.branch(x))


def demo3d() -> nn.Module:
    return nn.Sequential(
        conv_norm_relu_3d(3, 16),
        ResidualBlock3d(16),
        conv_norm_relu_3d(16, 32, stride=2),
        conv_norm_relu_3d(32, 32),
        classifier_head_3d(32, 10),
    )


def odd3d() -> nn.Module:
    """Channel counts that fill no vector register."""
    return nn.Sequential(
        conv_norm_relu_3d(3, 20),
        ResidualBlock3d(20),
        conv_norm_relu_3d(20, 90, stride=2),
        ResidualBlock3d(90),
        nn.Conv3d(90, 5, 1),
    )


def c3d() -> nn.Module:
    """The convolutional part of C3D, with a pooled head in place of its two wide dense layers."""
    stages = [(3, 64), (64, 128), (128, 256, 256), (256, 512, 512), (512, 512, 512)]
    layers: list[nn.Module] = []
    for index, widths in enumerate(stages):
        for inputs, outputs in pairwise(widths):
            conv = nn.Conv3d(inputs, outputs, 3, padding=1)
            # With no norm layers, PyTorch's default initialisation lets the biases drown the input.
            nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
            layers += [conv, nn.ReLU()]
        layers.append(nn.MaxPool3d((1, 2, 2) if index == 0 else 2))
    return nn.Sequential(*layers, classifier_head_3d(512, 101))


class UNet3d(nn.Module):
    """In the style of nnU-Net: instance norm, strided convs down and transposed convs up."""

    def __init__(self, widths: Sequence[int], channels: int = 4, classes: int = 3) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.stem = self.stage(channels, widths[0])
        self.down = nn.ModuleList(self.stage(narrow, wide, stride=2) for narrow, wide in steps)
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(steps))
        self.merge = nn.ModuleList(self.stage(2 * narrow, narrow) for narrow, _ in reversed(steps))
        self.head = nn.Conv3d(widths[0], classes, 1)

    @staticmethod
    def stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(
            nn.Conv3d(inputs, outputs, 3, stride, padding=1),
            nn.InstanceNorm3d(outputs, affine=True),
            nn.LeakyReLU(),
            nn.Conv3d(outputs, outputs, 3, padding=1),
            nn.InstanceNorm3d(outputs, affine=True),
            nn.LeakyReLU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        return self.head(x)


class UNet2d(nn.Module):
    """Batch norm, max pooling down and bilinear upsampling up."""

    def __init__(self, widths: Sequence[int], channels: int = 3, classes: int = 2) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.stem = self.stage(channels, widths[0])
        self.down = nn.ModuleList(self.stage(narrow, wide) for narrow, wide in steps)
        self.merge = nn.ModuleList(self.stage(wide + narrow, narrow) for narrow, wide in reversed(steps))
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for merge in self.merge:
            upsampled = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = merge(torch.cat([upsampled, skips.pop()], dim=1))
        return self.head(x)


class EncoderLayer(nn.Module):
    """A BERT-style layer. nn.TransformerEncoderLayer would fix the sequence length when traced."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_shape = (heads, width // heads)
        self.query, self.key, self.value, self.project = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.mlp_norm = nn.LayerNorm(width)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], x.shape[1], *self.head_shape).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        attended = nn.functional.scaled_dot_product_attention(
            self.split_heads(self.query(x)), self.split_heads(self.key(x)), self.split_heads(self.value(x))
        )
        x = self.attention_norm(x + self.project(attended.transpose(1, 2).flatten(2)))
        return self.mlp_norm(x + self.mlp(x))


def encoder() -> nn.Module:
    return nn.Sequential(*(EncoderLayer(width=768, heads=12) for _ in range(12)))


class LstmTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 32)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


def vit_b_16() -> nn.Module:
    model = models.vit_b_16()
    # torchvision starts these at zero, which would make every output zero.
    nn.init.normal_(model.heads.head.weight, std=0.02)
    nn.init.normal_(model.class_token, std=0.02)
    return model


def convnext_tiny() -> nn.Module:
    # The default scale of 1e-6 would hide any error inside a block.
    return models.convnext_tiny(layer_scale=0.5)


def pruned() -> nn.Module:
    """A dense layer with nine in ten of its blocks, of 16 outputs by one input, set to zero."""
    layer = nn.Linear(768, 3072)
    kept = torch.rand(3072 // 16, 768) < 0.1
    layer.weight.data *= kept.repeat_interleave(16, dim=0)
    return layer


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    # The names of the input axes that may be symbolic; None where the network fixes the size.
    symbolic_axes: tuple[str | None, ...]
    # What it needs, unless the command line says otherwise.
    exporter: str = "torchscript"
    opset: int | None = None


CLIP = (1, 3, 16, 112, 112)
SCAN = (1, 1, 64, 64, 64)
LATENT = (1, 16, 3, 24, 32)
IMAGE = (1, 3, 224, 224)
VOLUME_AXES = ("batch", None, "depth", "height", "width")
FIXED_VOLUME = (None,) * 5
IMAGE_AXES = ("batch", None, "height", "width")
SEQUENCE_AXES = ("batch", "sequence", None)
BATCH_AXIS = ("batch", None, None, None)

SUITE = {
    "r3d_18": Network(models.video.r3d_18, CLIP, VOLUME_AXES),
    "resnet18": Network(models.resnet18, IMAGE, IMAGE_AXES),
    "c3d": Network(c3d, CLIP, VOLUME_AXES),
    "unet3d": Network(partial(UNet3d, (32, 64, 128, 256)), (1, 4, 64, 64, 64), VOLUME_AXES),
    "r2plus1d_18": Network(models.video.r2plus1d_18, CLIP, VOLUME_AXES),
    "nnunet": Network(partial(UNet3d, (32, 64, 128, 256, 320), 1, 118), (1, 1, 112, 112, 128), VOLUME_AXES),
    "segresnet": Network(volumetric.segresnet, (1, 4, 96, 96, 96), VOLUME_AXES),
    "swin_unetr": Network(volumetric.swin_unetr, SCAN, FIXED_VOLUME),
    "video_vae": Network(partial(volumetric.video_decoder, (256, 128, 64)), LATENT, VOLUME_AXES),
    "resenc": Network(volumetric.resenc, (1, 1, 40, 96, 80), VOLUME_AXES),
    "wan_vae": Network(volumetric.WanDecoder, (1, 16, 2, 8, 12), FIXED_VOLUME, exporter="dynamo"),
    "resnet3d_50": Network(volumetric.resnet3d_50, (1, 1, 96, 96, 96), VOLUME_AXES),
    "mednext": Network(volumetric.mednext, (1, 1, 48, 64, 64), VOLUME_AXES),
    "voxelmorph": Network(volumetric.Registration, (1, 2, 64, 80, 64), FIXED_VOLUME, opset=20),
    "resnet50": Network(models.resnet50, IMAGE, IMAGE_AXES),
    "mobilenet_v2": Network(models.mobilenet_v2, IMAGE, IMAGE_AXES),
    "efficientnet_b0": Network(models.efficientnet_b0, IMAGE, IMAGE_AXES),
    "vit_b_16": Network(vit_b_16, IMAGE, BATCH_AXIS),
    "encoder": Network(encoder, (1, 128, 768), SEQUENCE_AXES),
}

# Other shapes and families, to show that a gain on the suite is general.
EXTRAS = {
    "unet3d_small": Network(partial(UNet3d, (16, 32, 64)), (1, 4, 16, 16, 16), VOLUME_AXES),
    "odd3d": Network(odd3d, (1, 3, 19, 45, 37), VOLUME_AXES),
    "unet2d": Network(partial(UNet2d, (32, 64, 128, 256)), (1, 3, 256, 256), IMAGE_AXES),
    "lstm": Network(LstmTagger, (1, 100, 128), SEQUENCE_AXES),
    "pruned": Network(pruned, (1, 128, 768), SEQUENCE_AXES),
    "densenet121": Network(models.densenet121, IMAGE, IMAGE_AXES),
    "resnext50": Network(models.resnext50_32x4d, IMAGE, IMAGE_AXES),
    "shufflenet_v2": Network(models.shufflenet_v2_x1_0, IMAGE, IMAGE_AXES),
    "convnext_tiny": Network(convnext_tiny, IMAGE, IMAGE_AXES),
    "swin_t": Network(models.swin_t, IMAGE, BATCH_AXIS),
}

# More 3-D networks, for the same purpose.
VOLUMES = {
    "monai_unet": Network(volumetric.monai_unet, (1, 1, 96, 96, 96), VOLUME_AXES),
    "dynunet": Network(volumetric.dynunet, (1, 1, 24, 96, 96), VOLUME_AXES),
    "vnet": Network(volumetric.vnet, SCAN, VOLUME_AXES),
    "attention_unet": Network(volumetric.attention_unet, SCAN, VOLUME_AXES),
    "basic_unet": Network(volumetric.basic_unet, SCAN, VOLUME_AXES),
    "highresnet": Network(volumetric.highresnet, (1, 1, 40, 40, 40), VOLUME_AXES),
    "unetr": Network(volumetric.unetr, SCAN, FIXED_VOLUME),
    "densenet3d": Network(volumetric.densenet3d, SCAN, VOLUME_AXES),
    "autoencoder_kl": Network(volumetric.autoencoder_kl, (1, 3, 12, 12, 12), VOLUME_AXES),
    "video_vae_rms": Network(
        partial(volumetric.video_decoder, (192, 96, 48), True, "replicate"), LATENT, VOLUME_AXES
    ),
    "mc3_18": Network(models.video.mc3_18, CLIP, VOLUME_AXES),
    "s3d": Network(models.video.s3d, (1, 3, 16, 224, 224), FIXED_VOLUME),
}

# Single layers, to compare a schedule with a peer or with the generic kernel.
LAYERS = {
    "dense512": Network(partial(nn.Linear, 512, 512), (512, 512), ("batch", None)),
    **{
        name: Network(conv.build, (1, conv.inputs, *conv.size), VOLUME_AXES[: 2 + len(conv.size)])
        for name, conv in CONVS.items()
    },
}

NETWORKS = {**SUITE, **EXTRAS, **VOLUMES, **LAYERS, "demo3d": Network(demo3d, (1, 3, 8, 24, 24), VOLUME_AXES)}
