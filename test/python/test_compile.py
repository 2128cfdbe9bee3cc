"""kiln.compile."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
from workbench import Workbench, noise, parse

import kiln


class Compile(Workbench):
    def test_takes_a_file_or_a_model_in_memory(self) -> None:
        Path("-odd name.onnx").write_bytes(self.layer.model.SerializeToString())
        modules = [
            kiln.compile("-odd name.onnx"),
            kiln.compile(self.layer.model, "proto.so"),
            kiln.compile(self.layer.model.SerializeToString(), Path("bytes.so")),
        ]
        self.assertEqual([str(module) for module in modules], ["-odd name.so", "proto.so", "bytes.so"])
        self.assertEqual(len({module.read_bytes() for module in modules}), 1)

    def test_passes_on_its_options(self) -> None:
        fixed = kiln.load(kiln.compile("model.onnx", input_shapes={"x": (2, 64)}, flags=["-O", "1"]))
        self.assertEqual(fixed.outputs[0].shape, (2, 48))
        self.assertIn({"name": "-O", "value": "1"}, fixed.metadata["options"])
        bounded = kiln.load(kiln.compile("model.onnx", dims={"rows": (1, 2, 4)}))
        self.assertRaisesRegex(kiln.InputError, "from 1 to 4", bounded.run, {"x": noise(5, 64)})

    def test_makes_inputs_constant(self) -> None:
        model = parse(
            "(float[2, 3] x, int64[1] axes) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
        )
        module = kiln.load(kiln.compile(model, "sum.so", constants={"axes": [1]}))
        self.assertEqual(module.run({"x": np.ones((2, 3), np.float32)})["y"].tolist(), [3, 3])

    def test_raises_the_compilers_words(self) -> None:
        with self.assertRaisesRegex(kiln.CompileError, r"^unknown target 'cudda'.*did you mean 'cuda'"):
            kiln.compile("model.onnx", target="cudda")
        self.assertRaisesRegex(kiln.CompileError, "absent.onnx", kiln.compile, "absent.onnx")
        self.assertRaisesRegex(kiln.CompileError, "give an output", kiln.compile, self.layer.model)

    def test_relays_warnings(self) -> None:
        Path("records.jsonl").write_text("not a record\n")
        with self.assertWarnsRegex(UserWarning, "records.jsonl"):
            kiln.compile("model.onnx", tuning_records=Path("records.jsonl"))

    def test_refuses_what_is_no_model(self) -> None:
        for model in (None, 3, {"x": 1}, noise(2), self.layer):
            self.assertRaisesRegex(kiln.CompileError, "give an ONNX file", kiln.compile, model, "m.so")

    def test_warns_when_the_module_would_hide_a_script(self) -> None:
        Path("model.py").write_text("class Net: pass\n")
        with self.assertWarnsRegex(UserWarning, "import model.so in place of model.py"):
            self.assertEqual(kiln.compile("model.onnx"), Path("model.so"))
        with (
            self.assertWarnsRegex(UserWarning, "import numpy.so in place of"),
            mock.patch("sys.path", ["", *sys.path]),
        ):
            kiln.compile("model.onnx", "numpy.so")

    def test_random_ops_may_take_a_seed_in_each_run(self) -> None:
        model = parse("(float[500] x) => (float[500] y) { y = RandomNormalLike(x) }")
        x = {"x": noise(500)}
        fixed = kiln.load(kiln.compile(model, "fixed.so")).run(x)["y"]
        module = kiln.load(kiln.compile(model, "seeded.so", flags=["--seed-input", "seed"]))
        draws = [module.run({**x, "seed": np.int64(seed)})["y"] for seed in (0, 1, 2, 1 << 32, 1)]
        np.testing.assert_allclose(draws[0], fixed, atol=1e-5)
        np.testing.assert_array_equal(draws[1], draws[4])
        self.assertLess(np.abs(np.corrcoef(draws[:4]) - np.eye(4)).max(), 0.15)
