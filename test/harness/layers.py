"""Small networks of convs, and their answers by Kiln and by ONNX Runtime's plain kernels."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from workbench import noise, parse

import kiln

SAME = "<pads = [1, 1, 1, 1, 1, 1]>"


def filters(outputs: int, channels: int, *size: int, seed: int = 1) -> Any:
    """A weight that keeps its input's scale; by default 3x3x3."""
    weight = noise(outputs, channels, *(size or (3, 3, 3)), seed=seed)
    return weight / np.float32(weight[0].size ** 0.5)


def network(x: Any, nodes: str, result: str = "float", **weights: Any) -> onnx.ModelProto:
    """From an input `x` of this array's shape to an output `y`."""
    model = parse(f"(float{list(x.shape)} x) => ({result} y) {{ {nodes} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def directly(model: onnx.ModelProto, x: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


class Compiled:
    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        with tempfile.TemporaryDirectory(prefix="kiln-test-") as folder:
            self.module = kiln.load(kiln.compile(model, Path(folder, "network.so"), **options), threads=2)

    def __call__(self, x: Any) -> Any:
        return self.module.run({"x": x})["y"]

    def count(self, part: str) -> int:
        """The kernels with this in their implementation's name."""
        return sum(part in kernel["impl"] for kernel in self.module.metadata["kernels"])
