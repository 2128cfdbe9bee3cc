#!/usr/bin/env python3
"""Quantizes ONNX test cases, such as export.py writes, to int8 with ONNX Runtime's own tool.

CASE becomes CASE_int8 beside it. Its expected output is ONNX Runtime's, in the mode that does not saturate.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

FORMATS = {"qdq": quantization.QuantFormat.QDQ, "operators": quantization.QuantFormat.QOperator}
TYPES = {"int8": quantization.QuantType.QInt8, "uint8": quantization.QuantType.QUInt8}


class Calibration:
    """Hands the case's own input to the tool, once."""

    def __init__(self, inputs: dict[str, np.ndarray]) -> None:
        self.pending = [inputs]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self.pending.pop() if self.pending else None


def quantize_case(case: Path, options: argparse.Namespace) -> None:
    target = case.with_name(case.name + options.suffix)
    data = target / "test_data_set_0"
    shutil.copytree(case / "test_data_set_0", data, dirs_exist_ok=True)
    tensors = [onnx.load_tensor(file) for file in sorted(data.glob("input_*.pb"))]
    inputs = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}

    model = target / "model.onnx"
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder) / "prepared.onnx"
        quantization.quant_pre_process(case / "model.onnx", prepared, skip_symbolic_shape=True)
        if options.format == "dynamic":
            quantization.quantize_dynamic(prepared, model, per_channel=True)
        else:
            quantization.quantize_static(
                prepared,
                model,
                Calibration(inputs),
                quant_format=FORMATS[options.format],
                per_channel=True,
                activation_type=TYPES[options.activations],
            )

    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    for index, (port, value) in enumerate(zip(session.get_outputs(), session.run(None, inputs), strict=True)):
        onnx.save_tensor(onnx.numpy_helper.from_array(value, port.name), data / f"output_{index}.pb")
    print(target, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, metavar="CASE")
    parser.add_argument("--format", choices=[*FORMATS, "dynamic"], default="qdq")
    parser.add_argument("--activations", choices=list(TYPES), default="uint8")
    parser.add_argument("--suffix", default="_int8")
    options = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    for case in options.cases:
        quantize_case(case, options)


if __name__ == "__main__":
    main()
