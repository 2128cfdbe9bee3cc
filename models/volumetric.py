"""3-D networks as their users have them: from MONAI and torchvision, and like video autoencoders."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from diffusers import AutoencoderKLWan
from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet
from monai.networks import nets
from torch import Tensor, nn


class ChannelRmsNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(channels, 1, 1, 1).uniform_(0.75, 1.25))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6) * self.gain


class CausalConv(nn.Module):
    """A norm, SiLU and a 3x3x3 conv that sees the two frames before its own."""

    def __init__(self, inputs: int, outputs: int, rms: bool, padding: str) -> None:
        super().__init__()
        self.norm = ChannelRmsNorm(inputs) if rms else nn.GroupNorm(min(32, inputs // 2), inputs)
        self.conv = nn.Conv3d(inputs, outputs, 3, padding=(0, 1, 1))
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        active = nn.functional.silu(self.norm(x))
        return self.conv(nn.functional.pad(active, (0, 0, 0, 0, 2, 0), self.padding))


def video_decoder(widths: Sequence[int], rms: bool = False, padding: str = "constant") -> nn.Module:
    """Three convs a level, with nearest upsampling between the levels, from 16 latent channels to RGB."""
    layers: list[nn.Module] = []
    for level, (inputs, width) in enumerate(pairwise((16, *widths))):
        if level > 0:
            layers.append(nn.Upsample(scale_factor=(min(level, 2), 2, 2)))
        layers += [CausalConv(channels, width, rms, padding) for channels in (inputs, width, width)]
    return nn.Sequential(*layers, CausalConv(widths[-1], 3, rms, padding))


class WanDecoder(nn.Module):
    """The decoder of Wan's video autoencoder, which takes one latent frame at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.autoencoder = AutoencoderKLWan()

    def forward(self, latent: Tensor) -> Tensor:
        return self.autoencoder.decode(latent).sample


class Registration(nn.Module):
    """VoxelMorph, with the moving and the fixed image as the input's two channels."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nets.VoxelMorph()

    def forward(self, pair: Tensor) -> Tensor:
        return self.network(pair[:, :1], pair[:, 1:])[0]


def resenc() -> nn.Module:
    """nnU-Net's residual encoder preset."""
    return ResidualEncoderUNet(
        input_channels=1,
        n_stages=5,
        features_per_stage=(32, 64, 128, 256, 320),
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=(1, 2, 2, 2, (1, 2, 2)),
        n_blocks_per_stage=(1, 3, 4, 6, 6),
        num_classes=16,
        n_conv_per_stage_decoder=1,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
    )


def resnet3d_50() -> nn.Module:
    return nets.resnet50(spatial_dims=3, n_input_channels=1, num_classes=2, conv1_t_stride=2)


def mednext() -> nn.Module:
    return nets.MedNeXt(init_filters=24, in_channels=1, out_channels=14)


def segresnet() -> nn.Module:
    return nets.SegResNet(init_filters=16, in_channels=4, out_channels=3)


def swin_unetr() -> nn.Module:
    return nets.SwinUNETR(in_channels=1, out_channels=14, feature_size=24)


def monai_unet() -> nn.Module:
    return nets.UNet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)


def dynunet() -> nn.Module:
    """With the 1x3x3 filters that nnU-Net plans for thick slices."""
    filters = [(1, 3, 3), 3, 3, 3]
    strides = [1, (1, 2, 2), 2, 2]
    return nets.DynUNet(3, 1, 3, filters, strides, upsample_kernel_size=strides[1:], res_block=True)


def vnet() -> nn.Module:
    # Its dropout stays on in evaluation otherwise.
    return nets.VNet(out_channels=2, dropout_prob_down=None, dropout_prob_up=(None, 0.0))


def attention_unet() -> nn.Module:
    return nets.AttentionUnet(3, 1, 2, channels=(16, 32, 64, 128), strides=(2, 2, 2))


def basic_unet() -> nn.Module:
    return nets.BasicUNet(3, 1, 2)


def highresnet() -> nn.Module:
    return nets.HighResNet(3, 1, 2)


def unetr() -> nn.Module:
    return nets.UNETR(1, 14, (64, 64, 64), hidden_size=384, mlp_dim=1536, num_heads=6)


def densenet3d() -> nn.Module:
    return nets.DenseNet121(3, 1, 2)


def autoencoder_kl() -> nn.Module:
    """The decoder of MONAI's latent diffusion models, with its attention over the whole volume."""
    levels = (False, False, False)
    return nets.AutoencoderKL(3, channels=(32, 64, 128), num_res_blocks=1, attention_levels=levels).decoder
