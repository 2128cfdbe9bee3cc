"""When random ops draw afresh, and when they repeat."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from workbench import Workbench, noise, parse, targets

import kiln

X = {"x": noise(500)}


def drawing(attributes: str = "") -> onnx.ModelProto:
    return parse(f"(float[500] x) => (float[500] y) {{ y = RandomNormalLike{attributes}(x) }}")


def drawing_in_a_loop(attributes: str = "") -> onnx.ModelProto:
    body = f"""trip (int64 i, bool c) => (bool d, float[500] z) {{
        d = Identity(c)  z = RandomNormalLike{attributes}(x) }}"""
    graph = f"(float[500] x) => (float[4, 500] y) {{ y = Loop<body = {body}>(trips, go) }}"
    return parse(graph, trips=np.array(4), go=np.array(True))


class RandomOps(Workbench):
    def assert_independent(self, draws: Any) -> None:
        # Seven standard deviations.
        self.assertLess(np.abs(np.corrcoef(draws) - np.eye(len(draws))).max(), 7 / 500**0.5)

    def test_each_run_and_each_context_draws_afresh(self) -> None:
        for target in targets():
            path = kiln.compile(drawing(), f"{target['target']}.so", **target)
            first, second = kiln.load(path), kiln.load(path)
            self.assert_independent([module.run(X)["y"] for module in [first] * 5 + [second]])

    def test_every_op_without_a_seed_does(self) -> None:
        graph = """(float[500] x) => (float[500] a, float[500] b, float[500] c, int32[1, 500] d) {
            a = RandomUniform<shape = [500]>()
            half = Sigmoid(x)
            b = Bernoulli(half)
            c = Dropout(x, ratio, training)
            d = Multinomial<sample_size = 500>(logits) }"""
        model = parse(graph, ratio=np.array(0.5, np.float32), training=np.array(True), logits=noise(1, 9))
        module = kiln.load(kiln.compile(model, "all.so"))
        first, second = module.run(X), module.run(X)
        for name in "abcd":
            self.assertGreater(np.mean(first[name] != second[name]), 0.2, name)

    def test_each_trip_of_a_loop_draws_afresh(self) -> None:
        module = kiln.load(kiln.compile(drawing_in_a_loop(), "loop.so"))
        self.assert_independent([*module.run(X)["y"], *module.run(X)["y"]])

    def test_a_seed_repeats_a_run_but_no_trip(self) -> None:
        module = kiln.load(kiln.compile(drawing_in_a_loop("<seed = 3.0>"), "seeded.so"))
        np.testing.assert_array_equal(module.run(X)["y"], module.run(X)["y"])
        self.assert_independent(module.run(X)["y"])

    def test_a_run_may_take_a_seed(self) -> None:
        module = kiln.load(kiln.compile(drawing(), "seeded.so", flags=["--seed-input", "seed"]))
        draws = [module.run({**X, "seed": np.int64(seed)})["y"] for seed in (0, 1, 2, 1 << 32, 1)]
        np.testing.assert_array_equal(draws[1], draws[4])
        self.assertLess(np.abs(np.corrcoef(draws[:4]) - np.eye(4)).max(), 0.15)

    def test_the_module_is_reproducible_and_can_be_verified(self) -> None:
        onnx.save(drawing(), "random.onnx")
        self.shell("kiln compile random.onnx -o a.so && kiln compile random.onnx -o b.so")
        self.assertEqual(Path("a.so").read_bytes(), Path("b.so").read_bytes())
        self.shell("kiln verify random.onnx")
        self.shell("kiln compile random.onnx --dump-dir dump && kiln compile dump/00-import.txt -o c.so")

    def test_firmware_needs_a_seed(self) -> None:
        onnx.save(drawing(), "random.onnx")
        self.assert_refused("kiln compile random.onnx --target cortex-m7", "--seed-input")
        self.shell("kiln compile random.onnx --target cortex-m7 --seed-input seed")
