#!/usr/bin/env python3
"""Exports networks with seeded random weights as ONNX test cases.

Each case is OUT/NAME/model.onnx with test_data_set_0/{input,output}_0.pb, where PyTorch computes the output
in float64. `tools/bootstrap python` makes the environment this needs. The committed demo comes from:

    models/export.py demo3d --out models --output-dtype float32
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import onnx
import torch
from networks import EXTRAS, LAYERS, NETWORKS, SUITE, VOLUMES, Network
from torch import Tensor, nn

INPUT_NAME = "input"
OUTPUT_NAME = "output"
GROUPS = {"suite": list(SUITE), "extras": list(EXTRAS), "volumes": list(VOLUMES), "layers": list(LAYERS)}
DEFAULT_OPSETS = {"torchscript": 17, "dynamo": 18}
BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
NORMS = (*BATCH_NORMS, nn.InstanceNorm3d, nn.GroupNorm, nn.LayerNorm)


def randomise_scales_and_biases(model: nn.Module) -> None:
    """Scales start at one and many biases at zero, so a compiler that dropped them would go unnoticed."""
    for module in model.modules():
        if isinstance(module, NORMS) and module.weight is not None:
            nn.init.uniform_(module.weight, 0.75, 1.25)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") and not parameter.any():
            nn.init.normal_(parameter, std=0.1)


def calibrate_batch_norms(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Measures the running statistics; with the initial ones, activations vanish or explode with depth."""
    norms = [module for module in model.modules() if isinstance(module, BATCH_NORMS)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    model(torch.randn(2, *input_shape[1:]))
    model.eval()


def build_model(network: Network, seed: int) -> nn.Module:
    """The weights depend on the seed alone, so exports at different shapes are the same network."""
    torch.manual_seed(seed)
    model = network.build().eval()
    with torch.no_grad():
        randomise_scales_and_biases(model)
        calibrate_batch_norms(model, network.input_shape)
    return model


def write_model(
    model: nn.Module, example: Tensor, symbols: dict[int, str], path: Path, exporter: str, opset: int | None
) -> None:
    settings: dict[str, object]
    if exporter == "dynamo":
        if symbols and example.shape[0] == 1:
            # torch.export takes a size of one for a constant.
            example = torch.cat([example, example])
        settings = {"dynamo": True, "external_data": False, "dynamic_shapes": (symbols,) if symbols else None}
    else:
        settings = {"dynamo": False, "dynamic_axes": {INPUT_NAME: symbols} if symbols else None}
    torch.onnx.export(
        model,
        (example,),
        str(path),
        input_names=[INPUT_NAME],
        output_names=[OUTPUT_NAME],
        opset_version=opset or DEFAULT_OPSETS[exporter],
        verbose=False,
        **settings,
    )


def convolve_by_slabs(conv: nn.Conv3d, x: Tensor) -> Tensor:
    """In float64, PyTorch unfolds a conv's whole input, which for a CT takes tens of gigabytes."""
    slab = 4
    stride, reach = conv.stride[0], (conv.kernel_size[0] - 1) * conv.dilation[0] + 1
    x = nn.functional.pad(x, (0, 0, 0, 0, conv.padding[0], conv.padding[0]))
    settings = (conv.weight, conv.bias, conv.stride, (0, *conv.padding[1:]), conv.dilation, conv.groups)
    starts = range(0, x.shape[2] - reach + 1, slab * stride)
    slabs = (x[:, :, start : start + (slab - 1) * stride + reach] for start in starts)
    return torch.cat([nn.functional.conv3d(each, *settings) for each in slabs], 2)


def answer_in_float64(model: nn.Module, example: Tensor) -> Tensor:
    for module in model.modules():
        if type(module) is nn.Conv3d:  # A subclass may pad in its own way.
            module.forward = partial(convolve_by_slabs, module)
    with torch.no_grad():
        return model.double()(example.double())


def write_tensor(tensor: Tensor, name: str, path: Path) -> None:
    onnx.save_tensor(onnx.numpy_helper.from_array(tensor.numpy(), name), str(path))


def export_case(name: str, options: argparse.Namespace) -> None:
    network = NETWORKS[name]
    model = build_model(network, options.seed)
    example = torch.randn(options.input_shape or network.input_shape)
    symbols = {axis: symbol for axis, symbol in enumerate(network.symbolic_axes) if symbol}

    case = options.out / name
    data = case / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    exporter, opset = options.exporter or network.exporter, options.opset or network.opset
    write_model(model, example, symbols if options.dynamic else {}, case / "model.onnx", exporter, opset)
    expected = answer_in_float64(model, example)
    write_tensor(example, INPUT_NAME, data / "input_0.pb")
    write_tensor(expected.to(getattr(torch, options.output_dtype)), OUTPUT_NAME, data / "output_0.pb")
    print(f"{case}: {list(example.shape)} -> {list(expected.shape)}, spread {expected.std():.3g}", flush=True)


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.split("x")
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"'{text}' is not a shape such as 1x3x224x224")
    return tuple(map(int, sizes))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*GROUPS, *NETWORKS]
    parser.add_argument("names", nargs="+", choices=names, metavar="NAME", help="\n".join(names))
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parent / "generated", help="default: models/generated"
    )
    parser.add_argument(
        "--exporter", choices=list(DEFAULT_OPSETS), help="default: torchscript, where it works"
    )
    parser.add_argument("--opset", type=int, help="default: 17 for torchscript, 18 for dynamo")
    parser.add_argument("--dynamic", action="store_true", help="symbolic batch, spatial and sequence sizes")
    parser.add_argument("--input-shape", type=parse_shape, help="such as 8x3x160x160")
    parser.add_argument("--output-dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.names = [member for name in options.names for member in GROUPS.get(name, [name])]
    return options


def check_input_shape(name: str, shape: tuple[int, ...]) -> None:
    network = NETWORKS[name]
    pattern = [
        symbol or size for symbol, size in zip(network.symbolic_axes, network.input_shape, strict=True)
    ]
    if len(shape) != len(pattern) or any(
        isinstance(wanted, int) and size != wanted for size, wanted in zip(shape, pattern, strict=True)
    ):
        sys.exit(f"error: {name} takes an input of shape {' x '.join(map(str, pattern))}")


def main() -> None:
    options = parse_options()
    if options.input_shape:
        for name in options.names:
            check_input_shape(name, options.input_shape)
    for name in options.names:
        export_case(name, options)


if __name__ == "__main__":
    main()
