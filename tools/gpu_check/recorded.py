"""Cases that the GPU's machine cannot compute. Each writes its model, and returns an input and the answer."""

from pathlib import Path

import ml_dtypes
import onnx
import pretrained
import torch
from exporting import write_onnx
from monai.inferers import sliding_window_inference
from networks import UNet3d
from torch import Tensor

WINDOW_FLAGS = ("--window", "monai", "--overlap", "0.5", "--blend", "gaussian")


def resnet18(file: Path) -> tuple[Tensor, Tensor]:
    """Its filters are rounded to bfloat16, to halve the file. Folding the norms refills their low bits."""
    model, photograph = pretrained.classifier_and_photograph("resnet18.a1_in1k")
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        weight.copy_(weight.bfloat16())
    write_onnx(model, photograph, file)
    return photograph, model.double()(photograph.double())


def ct_unet(file: Path) -> tuple[Tensor, Tensor]:
    model, (volume, _) = pretrained.train_ct_unet(), pretrained.synthetic_ct(40)
    write_onnx(model, volume, file)
    return volume, model.double()(volume.double())


def windows(file: Path) -> tuple[Tensor, Tensor]:
    window, model, volume = (8, 8, 8), UNet3d((8, 16), channels=1).eval(), torch.randn(1, 1, 7, 11, 14)
    write_onnx(model, torch.zeros(1, 1, *window), file)
    return volume, sliding_window_inference(volume.double(), window, 1, model.double(), 0.5, "gaussian")


def low_bit_matmul(rows: int, file: Path) -> tuple[Tensor, Tensor]:
    depth, columns, block = 192, 72, 32
    codes, scales = torch.randint(-8, 8, (depth, columns)), torch.rand(depth // block, columns)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        low_bit (float[{rows}, {depth}] input) => (float[{rows}, {columns}] output) {{
            weight = DequantizeLinear <axis = 0, block_size = {block}> (codes, scales)
            output = MatMul(input, weight)
        }}""")
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(codes.numpy().astype(ml_dtypes.int4), "codes")
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(scales.numpy(), "scales"))
    onnx.save(model, file)
    x = torch.randn(rows, depth)
    return x, x.double() @ (codes * scales.double().repeat_interleave(block, 0))
