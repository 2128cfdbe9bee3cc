"""kiln.InferenceSession against ONNX Runtime's."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from workbench import BUILD, SOURCE, Layer, Workbench, noise, parse

import kiln

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def ports(session: Any) -> list[Any]:
    return [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]


class Sessions(Workbench):
    def setUp(self) -> None:
        super().setUp()
        for patch in (
            mock.patch.dict(os.environ, XDG_CACHE_HOME=os.getcwd()),
            mock.patch("kiln._compiler.subprocess", wraps=subprocess, PIPE=subprocess.PIPE),
        ):
            started = patch.start()
            self.addCleanup(patch.stop)
        self.commands = started.run

    def test_describes_and_answers_as_onnx_runtime_does(self) -> None:
        model = parse(
            """(float[batch, ?, 4] x, int64[2] n, float[4, 300] w)
                => (float[?, ?, ?] y, int64[?, ?] found, double[two] z, bool[2] positive) {
                y = MatMul(x, w)  found = NonZero(n)  z = Cast<to=11>(n)  positive = Cast<to=9>(n)
            }""",
            w=noise(4, 300),
        )
        onnx.helper.set_model_props(model, {"labels": "cat, dog"})
        ours, theirs = kiln.InferenceSession(model), onnxruntime.InferenceSession(model.SerializeToString())
        self.assertEqual(ports(ours), ports(theirs))
        for name, value in vars(ours.get_modelmeta()).items():
            self.assertEqual(value, getattr(theirs.get_modelmeta(), name))
        feeds = {"n": [0, 3], "x": noise(4, 3, 2).T}
        for names in (None, [], ["z", "y"]):
            for actual, expected in zip(ours.run(names, feeds), theirs.run(names, feeds), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
        self.assertRaisesRegex(kiln.InputError, "no output 'yy'", ours.run, ["yy"], feeds)

    def test_compiles_once_for_the_same_contents(self) -> None:
        for model in ("model.onnx", Path("model.onnx"), Path("model.onnx").read_bytes(), self.layer.model):
            self.layer.check(*kiln.InferenceSession(model).run(None, {"x": self.layer.x}))
        self.assertEqual(self.commands.call_count, 1)

    def test_follows_external_weights_and_mends_a_damaged_entry(self) -> None:
        for layer in (Layer(seed=2), Layer(seed=3)):
            layer.save("model.onnx", external="weights.bin")
            layer.check(*kiln.InferenceSession("model.onnx").run(None, {"x": layer.x}))
        for entry in Path("kiln/sessions").glob("*.so"):
            damaged = entry.read_bytes()[:-5000] + bytes(5000)
            entry.unlink()
            entry.write_bytes(damaged)
        layer.check(*kiln.InferenceSession("model.onnx").run(None, {"x": layer.x}))
        self.assertEqual(self.commands.call_count, 3)

    def test_honours_threads_and_fixed_sizes(self) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 5
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_free_dimension_override_by_name("rows", 3)
        before = set(os.listdir("/proc/self/task"))
        session = kiln.InferenceSession("model.onnx", options, [CPU])
        self.assertEqual(len(set(os.listdir("/proc/self/task")) - before), 4)
        self.assertEqual(ports(session), ports(onnxruntime.InferenceSession("model.onnx", options)))
        self.assertRaises(kiln.InputError, session.run, None, {"x": noise(4, 64)})

    def test_refuses_what_it_cannot_honour(self) -> None:
        profiling, replacing = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
        profiling.enable_profiling = True
        weight = onnxruntime.OrtValue.ortvalue_from_numpy(noise(64, 48))
        replacing.add_initializer("w", weight)
        for arguments, words in [
            ({"sess_options": profiling}, "enable_profiling"),
            ({"sess_options": replacing}, "initializers"),
            ({"providers": ["TensorrtExecutionProvider", CPU]}, "no TensorrtExecutionProvider"),
            ({"providers": [(CUDA, {"gpu_mem_limit": 1})]}, "gpu_mem_limit"),
            ({"providers": [CUDA], "provider_options": [{"gpu_mem_limit": 1}]}, "gpu_mem_limit"),
            ({"disabled_optimizers": ["x"]}, "disabled_optimizers"),
        ]:
            self.assertRaisesRegex(kiln.InputError, words, kiln.InferenceSession, "model.onnx", **arguments)
        self.assertRaisesRegex(kiln.CompileError, "not an ONNX model", kiln.InferenceSession, b"<html>")

    def test_a_missing_gpu_gives_way_only_to_a_listed_cpu(self) -> None:
        absent = (CUDA, {"device_id": 99})
        self.assertRaises(kiln.UnavailableError, kiln.InferenceSession, "model.onnx", providers=[absent])
        with self.assertWarnsRegex(UserWarning, "no CUDA device 99"):
            self.assertEqual(kiln.InferenceSession("model.onnx", None, [absent, CPU]).get_providers(), [CPU])

    def test_runs_on_cuda(self) -> None:
        if not (BUILD / "cuda-sim").is_dir():
            self.skipTest("the CUDA test driver needs cuda.h; run tools/bootstrap")
        np.save("x.npy", self.layer.x)
        Path("serve.py").write_text(f"""if True:
            import kiln, numpy
            session = kiln.InferenceSession("model.onnx", providers={[CUDA, CPU]})
            numpy.save("y.npy", *session.run(None, dict(x=numpy.load("x.npy"))))
            print(session.get_providers(), session.module.metadata["target"])
        """)
        printed = self.shell(
            f"LD_LIBRARY_PATH={BUILD}/cuda-sim KILN_CUDA_SIM_ARCH=86 '{sys.executable}' serve.py"
        )
        self.assertRegex(printed, f"{CUDA}.*cuda")
        self.layer.check(np.load("y.npy"))

    def test_the_manuals_example(self) -> None:
        section = (SOURCE / "docs/python.md").read_text().split("## In place of ONNX Runtime")[1]
        Path("models").symlink_to(SOURCE / "models")
        names: dict[str, Any] = {}
        exec(re.findall(r"```python\n(.*?)```", section, re.S)[0], names)
        self.assertEqual(names["scores"].shape, (1, 10))
