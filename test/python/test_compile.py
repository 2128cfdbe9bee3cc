"""kiln.compile."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
from workbench import Layer, Workbench, noise, parse

import kiln


class Compile(Workbench):
    def test_takes_a_file_or_a_model_in_memory(self) -> None:
        Path("-odd name.onnx").write_bytes(self.layer.model.SerializeToString())
        modules = [
            kiln.compile("-odd name.onnx"),
            kiln.compile(self.layer.model, "proto.so"),
            kiln.compile(self.layer.model.SerializeToString(), Path("bytes.so")),
        ]
        self.assertEqual([str(module) for module in modules[1:]], ["proto.so", "bytes.so"])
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

    def test_default_names_differ_and_hide_nothing(self) -> None:
        layers = {"fold0": self.layer, "fold1": Layer(seed=2)}
        for fold, layer in layers.items():
            Path(fold).mkdir()
            layer.save(f"{fold}/model.onnx")
        paths = [kiln.compile(f"{fold}/model.onnx") for fold in layers]
        self.assertEqual(kiln.compile("fold0/../fold0/model.onnx"), paths[0])
        self.assertNotIn(kiln.compile("fold0/model.onnx", dims={"rows": 1}), paths)
        for path, layer in zip(paths, layers.values(), strict=True):
            layer.check(kiln.load(path).run({"x": layer.x})["y"])
        Path("model.py").write_text("print('the script')\n")
        self.assertIn("the script", self.shell(f"{sys.executable} -c 'import model'"))

    def test_warns_when_the_module_would_hide_a_script(self) -> None:
        Path("model.py").write_text("class Net: pass\n")
        with self.assertWarnsRegex(UserWarning, "import model.so in place of model.py"):
            kiln.compile("model.onnx", "model.so")
        with (
            self.assertWarnsRegex(UserWarning, "import numpy.so in place of"),
            mock.patch("sys.path", ["", *sys.path]),
        ):
            kiln.compile("model.onnx", "numpy.so")
