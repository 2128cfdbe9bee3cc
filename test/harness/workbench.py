"""A folder to run `kiln` in, and the models that the Python tests share."""

import ctypes
import os
import platform
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
import onnx

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["KILN_BUILD_DIR"])
DEMO = SOURCE / "models/demo3d"

needs_x86 = unittest.skipUnless(platform.machine() == "x86_64", "compiles for x86-64 and runs the result")


def targets() -> list[dict[str, Any]]:
    """Keywords for `kiln.compile`: the CPU, OpenCL, and CUDA if its test driver has been built."""
    found = [{"target": "cpu"}, {"target": "opencl"}]
    if (driver := BUILD / "cuda-sim/libcuda.so.1").exists():
        ctypes.CDLL(str(driver))  # Modules then find it by its name.
        found.append({"target": "cuda", "arch": "sm_80"})
    return found


def parse(graph: str, **weights: Any) -> onnx.ModelProto:
    """`graph` is in ONNX's text syntax, from the list of inputs on."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> test {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(data, name) for name, data in weights.items())
    return model


def noise(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Layer:
    """y = relu(x w), with a symbolic number of rows."""

    def __init__(self, seed: int = 1, columns: int = 48) -> None:
        self.w = noise(64, columns, seed=seed)
        self.x = noise(3, 64)
        self.model = parse(
            f"(float[rows, 64] x) => (float[rows, {columns}] y) {{ a = MatMul(x, w)  y = Relu(a) }}", w=self.w
        )

    def save(self, path: str, external: str | None = None) -> None:
        if external:
            Path(path).with_name(external).unlink(missing_ok=True)  # ONNX would append to it.
        copy = onnx.load_from_string(self.model.SerializeToString())
        onnx.save(copy, path, save_as_external_data=bool(external), location=external)

    def check(self, y: Any, x: Any = None) -> None:
        expected = np.maximum((self.x if x is None else x).astype(np.float64) @ self.w, 0)
        np.testing.assert_equal(y.shape, expected.shape)
        np.testing.assert_array_less(np.linalg.norm(y - expected), 1e-5 * np.linalg.norm(expected))


def save_large_model(path: str, rows: int, last: Any, layer: Layer) -> None:
    """y = table[i] w. The table is zeros but for its last row, and takes no room on the disk."""
    model = parse(
        "(int64[1] i) => (float[1, 48] y) { row = Gather(table, i)  y = MatMul(row, w) }", w=layer.w
    )
    table = model.graph.initializer.add(name="table", dims=[rows, 64], data_type=onnx.TensorProto.FLOAT)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    Path(path).write_bytes(model.SerializeToString())
    with Path(path).with_name("table.bin").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())


class Workbench(unittest.TestCase):
    """Each test starts in a fresh folder that holds `layer` as model.onnx."""

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="kiln-test-")
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        self.layer = Layer()
        self.layer.save("model.onnx")

    def shell(self, command: str, status: int = 0, **options: Any) -> str:
        """Returns what it wrote to both streams."""
        result = subprocess.run(
            command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )
        self.assertEqual(result.returncode, status, f"{command}\n{result.stdout}")
        return result.stdout

    def assert_refused(self, command: str, words: str, **options: Any) -> None:
        self.assertIn(words, self.shell(command, status=1, **options))


def contents(folder: str = ".") -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def check_sums(printed: str, *layers: Layer) -> None:
    """Of print_sums.c."""
    expected = [np.maximum(layer.w.sum(0, np.float64), 0).sum() for layer in layers]
    np.testing.assert_allclose([float(line) for line in printed.split()], expected, rtol=1e-5)
