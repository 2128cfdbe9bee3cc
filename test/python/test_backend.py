"""kiln.backend, on its own and under ONNX's test runner.

KILN_BACKEND_TESTS is a pattern for the runner's cases, such as "^test_(?!operator)", in place of the sample.
"""

import os
import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
from workbench import Workbench, parse

import kiln.backend

SAMPLE = (
    "^test_(relu|add_bcast|basic_conv_with_padding|nonzero_example|reduce_sum_keepdims_example|if|equal|top_k"
    "|quantizelinear_int4|cast_INT4_to_FLOAT|cast_FLOAT_to_BFLOAT16|cast_FLOAT8E4M3FN_to_FLOAT|clip_example"
    "|cast_FLOAT_to_INT4)_cpu$"
)


def load_tests(_: object, tests: unittest.TestSuite, __: object) -> unittest.TestSuite:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Making ONNX's cases overflows on purpose.
        runner = onnx.backend.test.BackendTest(kiln.backend, __name__)
    runner.include(os.environ.get("KILN_BACKEND_TESTS", SAMPLE))
    for name in Path(__file__).with_name("backend_differences.txt").read_text().splitlines()[1:]:
        runner.xfail(f"^{name}_cpu$")
    nodes = runner.test_cases["OnnxBackendNodeModelTest"]
    names = unittest.defaultTestLoader.getTestCaseNames(nodes)
    chosen = [nodes(name) for name in names if not getattr(getattr(nodes, name), "__unittest_skip__", False)]
    assert chosen, "the pattern matches no case"
    tests.addTests(chosen)
    return tests


class Adapter(Workbench):
    def test_runs_a_model_on_a_list_or_a_dict(self) -> None:
        prepared = kiln.backend.prepare(self.layer.model)
        self.layer.check(prepared.run([self.layer.x])[0])
        self.layer.check(prepared.run({"x": self.layer.x})["y"])

    def test_runs_a_node(self) -> None:
        node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
        [y] = kiln.backend.run_node(node, [np.float32([1, 5]), np.float32(2)])
        self.assertEqual(y.tolist(), [1, 2])

    def test_follows_an_input_that_decides_an_axis(self) -> None:
        prepared = kiln.backend.prepare(
            parse("(float[2, 3] x, int64[1] axes) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
        )
        x, axes = np.ones((2, 3), np.float32), np.int64([0])
        self.assertEqual(prepared.run([x, axes])[0].tolist(), [2, 2, 2])
        axes[0] = 1
        self.assertEqual(prepared.run([x, axes])[0].tolist(), [3, 3])

    def test_refuses_an_unknown_op_when_it_prepares(self) -> None:
        model = parse("(float[2] x) => (float[2] y) { y = Unheard(x) }")
        self.assertRaisesRegex(kiln.CompileError, "Unheard", kiln.backend.prepare, model)
