"""What the bundle checks: trained networks, each schedule on a small awkward case, the suite and layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import recorded
import torch
from export import BATCH_NORMS, calibrate_batch_norms, randomise_scales_and_biases
from exporting import export
from networks import NETWORKS, SUITE, EncoderLayer
from torch import Tensor, nn

# A prime, so that no tile or vector width lines up with it.
PERIOD = 13
TIMED_GROUPS = ("layer", "suite")


@dataclass(frozen=True)
class Variant:
    precision: str = "fp32"
    impl: str | None = None
    target: str = "cuda"


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    variants: tuple[Variant, ...]
    write: Callable[[Path, Path], dict[str, object]]
    """Takes the names of the ONNX file and of the arrays, and returns what the manifest says of them."""
    flags: tuple[str, ...] = ()

    @property
    def is_timed(self) -> bool:
        return self.group in TIMED_GROUPS


def random_case(
    group: str,
    name: str,
    build: Callable[[], nn.Module],
    input_shape: tuple[int, ...],
    variants: tuple[Variant, ...],
) -> Case:
    """Its weights are random, and the GPU's machine computes its answer."""

    def write(onnx_file: Path, weights_file: Path) -> dict[str, object]:
        model = build().eval()
        randomise_scales_and_biases(model)
        if group in TIMED_GROUPS:
            make_compressible(model, input_shape)
        return export(model, torch.randn(input_shape), onnx_file, weights_file)

    return Case(group, name, variants, write)


def recorded_case(
    group: str,
    name: str,
    record: Callable[[Path], tuple[Tensor, Tensor]],
    variants: tuple[Variant, ...],
    *flags: str,
) -> Case:
    """It travels with an input and its answer."""

    def write(onnx_file: Path, sample_file: Path) -> dict[str, object]:
        np.savez(sample_file, *(tensor.float().numpy() for tensor in record(onnx_file)))
        return {}

    return Case(group, name, variants, write, flags)


def repeat_channels(tensor: Tensor) -> None:
    for axis, size in enumerate(tensor.shape[:2]):
        tensor.copy_(tensor.index_select(axis, torch.arange(size) % PERIOD))


def make_compressible(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Repeats each layer's first few channels, so that gigabytes of prepared weights fit in the bundle."""
    for name, parameter in model.named_parameters():
        if name.endswith(("weight", "bias")):
            repeat_channels(parameter)
        if name.endswith("weight") and parameter.ndim >= 2:
            # Repeated terms add up in step, so they must be smaller to give sums of the same size.
            parameter /= max(parameter.shape[1] / PERIOD, 1) ** 0.5
    for module in model.modules():
        if isinstance(module, BATCH_NORMS):
            # With half of all units cut off, a deep random network magnifies any rounding a hundredfold.
            module.bias += 1
    calibrate_batch_norms(model, input_shape)
    # Kiln folds these into the weights, where a difference in the last bit would spoil the repetition.
    for name, statistic in model.named_buffers():
        if name.endswith("running_var"):
            repeat_channels(statistic)


def conv3d(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, padding=1), nn.ReLU())


def pools_and_norms() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 40, 1), nn.MaxPool2d(3, 2, 1), nn.InstanceNorm2d(40), nn.Softmax(1))


def mobile_block() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 22, 3, 2), nn.ReLU(), nn.Conv2d(22, 22, 3, groups=22), nn.Conv2d(22, 8, 1)
    )


def pruned_dense() -> nn.Module:
    dense = nn.Linear(200, 144)
    dense.weight.data *= (torch.rand(9, 200) < 0.2).repeat_interleave(16, 0)
    return dense


class QuantizedConv(nn.Conv2d):
    """The scales are powers of two, so that float32 and float64 round to the same bytes."""

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.fake_quantize_per_tensor_affine(self.weight, 2**-9, 0, -128, 127)
        return self._conv_forward(
            torch.fake_quantize_per_tensor_affine(x, 2**-5, 120, 0, 255), weight, self.bias
        )


def forced(*impls: str | None) -> tuple[Variant, ...]:
    return tuple(Variant(impl=impl, target=target) for impl in impls for target in ("cuda", "opencl"))


def on_tensor_cores(*impls: str) -> tuple[Variant, ...]:
    return tuple(Variant(precision, impl) for impl in impls for precision in ("tf32", "fp16", "bf16"))


def layer(channels: int, *volume: int) -> Case:
    name = f"conv3d_{channels}_{'x'.join(map(str, volume))}"
    return random_case("layer", name, partial(conv3d, channels, channels), (1, channels, *volume), PRECISIONS)


def network(group: str, name: str) -> Case:
    return random_case(group, name, NETWORKS[name].build, NETWORKS[name].input_shape, PRECISIONS)


# The suite's other models are checked only by name, or with their whole group.
TELLING_MODELS = ("unet3d", "video_vae", "r3d_18", "nnunet", "resnet50", "encoder")
CPU_MODELS = ("unet3d", "resnet50")
PRECISIONS = (Variant("fp32"), Variant("tf32"), Variant("fp16"))
LOW_BIT = (*forced("low_bit"), Variant("fp16", "low_bit"))
CONV_IMPLS = (
    "conv.direct",
    "conv.direct:split_k=4",
    "conv.winograd.f2x2x2",
    "conv.winograd.f4x4x4:chunk=16",
    "conv.winograd.f1x4x4",
)

# The most telling come first.
CASES = [
    # Whatever --arch says, this is compiled as by a user who names none.
    network("default", "demo3d"),
    recorded_case("trained", "trained_resnet18", recorded.resnet18, PRECISIONS),
    recorded_case("trained", "trained_unet", recorded.ct_unet, PRECISIONS),
    recorded_case("window", "windows", recorded.windows, PRECISIONS, *recorded.WINDOW_FLAGS),
    random_case(
        "schedule",
        "conv3d",
        partial(conv3d, 24, 37),
        (2, 24, 7, 9, 11),
        (
            *forced(*CONV_IMPLS),
            Variant(impl="fused.winograd"),
            *on_tensor_cores("mma.direct", "mma.halo", "mma.winograd"),
            Variant("fp16", "mma.direct:tile_m=32,tile_n=16,tile_k=128"),
            Variant("fp16", "mma.halo:tile_k=32,warps_k=2"),
        ),
    ),
    random_case("schedule", "stem", partial(conv3d, 3, 20, 2), (1, 3, 5, 17, 18), forced("conv.direct")),
    random_case(
        "schedule", "depthwise", partial(nn.Conv2d, 12, 12, 3, groups=12), (2, 12, 9, 11), forced("depthwise")
    ),
    random_case("schedule", "rows", pools_and_norms, (2, 3, 61, 67), forced(None)),
    random_case(
        "schedule",
        "attention",
        partial(EncoderLayer, 64, 2),
        (2, 37, 64),
        forced(None) + on_tensor_cores("mma"),
    ),
    random_case(
        "schedule",
        "textures",
        mobile_block,
        (1, 3, 29, 31),
        (Variant(target="adreno"), Variant("fp16", target="adreno")),
    ),
    random_case(
        "schedule",
        "sparse",
        pruned_dense,
        (13, 200),
        forced("bsr.threads", "bsr.split:team=8", "bsr.split:team=64"),
    ),
    random_case(
        "schedule",
        "int8",
        partial(QuantizedConv, 48, 37, 3, padding=1),
        (2, 48, 9, 11),
        (*forced("conv.direct.int8"), Variant(impl="mma.direct.int8")),
    ),
    *(
        recorded_case("schedule", f"low_bit_{rows}_rows", partial(recorded.low_bit_matmul, rows), LOW_BIT)
        for rows in (3, 37)
    ),
    # One instruction's worth of k, so that the output is what the tensor core returned.
    random_case("mma", "m16n8k8", partial(nn.Linear, 8, 16, bias=False), (16, 8), (Variant("tf32", "mma"),)),
    random_case(
        "mma", "m16n8k16", partial(nn.Linear, 16, 16, bias=False), (16, 16), on_tensor_cores("mma")[1:]
    ),
    *(network("suite", name) for name in TELLING_MODELS),
    layer(32, 64, 64, 64),
    layer(64, 16, 56, 56),
    layer(128, 8, 28, 28),
    layer(256, 4, 14, 14),
    layer(512, 2, 7, 7),
    *(network("suite", name) for name in SUITE if name not in TELLING_MODELS),
]
DEFAULT_NAMES = [case.name for case in CASES if case.group != "suite" or case.name in TELLING_MODELS]
# Its weights do not compress, so there is room for them only once, and not in each module.
FITS_ONLY_UNCOMPILED = "trained_resnet18"
