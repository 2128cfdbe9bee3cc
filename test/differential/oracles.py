"""Compares Kiln with engines that share none of its code: ONNX Runtime, and ONNX's reference implementation.

`kiln verify` cannot see a misread op, since its reference runs after the importer. These tests can.
KILN_DIFFERENTIAL_SEED draws other cases, and KILN_DIFFERENTIAL_ROUNDS multiplies their number.
"""

import os
import re
import tempfile
import unittest
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.reference
import onnxruntime
from onnx import helper, numpy_helper

import kiln

SEED = int(os.environ.get("KILN_DIFFERENTIAL_SEED", "0"))
ROUNDS = int(os.environ.get("KILN_DIFFERENTIAL_ROUNDS", "1"))
Arrays = list[Any]

onnxruntime.set_default_logger_severity(4)
onnxruntime.disable_telemetry_events()


@dataclass
class Constant:
    """An operand that goes into the model."""

    value: Any


@dataclass
class Case:
    """One node. An operand is an array, a Constant, or None where it is left out."""

    op: str
    operands: list[Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int | list[bool] = 1

    def __str__(self) -> str:
        def describe(operand: Any) -> str:
            if isinstance(operand, Constant):
                return str(operand.value.tolist()) if operand.value.size <= 8 else describe(operand.value)
            return "-" if operand is None else f"{operand.dtype}{list(operand.shape)}"

        return f"{self.op}({', '.join(map(describe, self.operands))}) {self.attributes}"

    def wanted(self) -> list[bool]:
        return [True] * self.outputs if isinstance(self.outputs, int) else self.outputs


def model_of(cases: list[Case], opset: int, dynamic: bool = False) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The cases side by side, and their inputs. With `dynamic`, each distinct size is a symbol."""
    graph, feeds = helper.make_graph([], "cases", [], []), {}
    for number, case in enumerate(cases):
        names = ["" if operand is None else f"in{number}_{i}" for i, operand in enumerate(case.operands)]
        for name, operand in zip(names, case.operands, strict=True):
            if isinstance(operand, Constant):
                graph.initializer.append(numpy_helper.from_array(operand.value, name))
            elif operand is not None:
                feeds[name] = operand
                shape = [f"n{number}_{size}" if dynamic and size != 1 else size for size in operand.shape]
                element = helper.np_dtype_to_tensor_dtype(operand.dtype)
                graph.input.append(helper.make_tensor_value_info(name, element, shape))
        outputs = [f"out{number}_{i}" if wanted else "" for i, wanted in enumerate(case.wanted())]
        domain, _, op = case.op.rpartition(".")
        graph.node.append(
            helper.make_node(op, names, outputs, f"case{number}", None, domain, **case.attributes)
        )
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs if name)
    others = {node.domain for node in graph.node} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in others)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11), feeds


def by_runtime(model: onnx.ModelProto, feeds: dict[str, Any]) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return list(onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds))


def by_reference(model: onnx.ModelProto, feeds: dict[str, Any]) -> Arrays:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [np.asarray(value) for value in onnx.reference.ReferenceEvaluator(model).run(None, feeds)]


def load(model: onnx.ModelProto, *flags: str) -> kiln.Module:
    with tempfile.TemporaryDirectory(prefix="kiln-test-") as folder:
        return kiln.load(kiln.compile(model, Path(folder, "model.so"), flags=flags), threads=1)


def agree(actual: Arrays, expected: Arrays) -> bool:
    """Floats may differ by a small part of their tensor's largest value. All else must be equal."""

    def alike(got: Any, want: Any) -> bool:
        if got.shape != want.shape or got.dtype != want.dtype:
            return False
        if got.dtype.kind != "f":
            return bool(np.array_equal(got, want))
        largest = np.abs(want[np.isfinite(want) & (np.abs(want) < 1e30)]).max(initial=1e-2)
        tolerance = 4e-3 if got.dtype == np.float16 else 2e-5
        return np.allclose(got, want, rtol=tolerance, atol=tolerance * float(largest), equal_nan=True)

    return len(actual) == len(expected) and all(map(alike, actual, expected))


def answers_to(case: Case, opset: int, oracles: Any = (by_runtime, by_reference)) -> list[Arrays]:
    """Of each oracle that takes the case."""
    answers = []
    for oracle in oracles:
        try:
            answers.append(oracle(*model_of([case], opset)))
        except Exception:  # Each has gaps, and errors of many types.
            continue
    return answers


class Differential(unittest.TestCase):
    def setUp(self) -> None:
        self.random = np.random.default_rng([SEED, *self._testMethodName.encode()])

    def noise(self, *shape: int) -> Any:
        return self.random.standard_normal(shape, np.float32)

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def maybe(self, value: Any) -> Any:
        return self.pick(value, None)

    def between(self, least: int, most: int, *shape: int) -> Any:
        return (
            self.random.integers(least, most + 1, shape)
            if shape
            else int(self.random.integers(least, most + 1))
        )

    def compare(self, judged: list[tuple[Case, list[Arrays]]], opset: int, dynamic: bool = False) -> None:
        """Kiln must give an oracle's answer, and so both where they agree. One compile serves all."""
        model, feeds = model_of([case for case, _ in judged], opset, dynamic)
        try:
            results = iter(load(model).run(feeds).values())
        except kiln.KilnError as error:
            if not (blamed := re.search(r"'case(\d+)'", str(error))):
                raise
            index = int(blamed[1])
            with self.subTest(str(judged[index][0]), dynamic=dynamic):
                self.fail(str(error))
            self.compare(judged[:index] + judged[index + 1 :], opset, dynamic)
            return
        for case, answers in judged:
            actual = [next(results) for wanted in case.wanted() if wanted]
            with self.subTest(str(case), dynamic=dynamic):
                if not any(agree(actual, answer) for answer in answers):
                    self.fail(f"Kiln gives\n{actual}\nand the oracles\n{answers}"[:3000])

    def check(self, draw: Any, count: int, opset: int, dynamic: bool = True, **options: Any) -> None:
        """Draws cases, of which the oracles must take most. Every second round has symbolic sizes."""
        for round_number in range(2 * ROUNDS):
            cases = [draw() for _ in range(count)]
            judged = [(case, answers) for case in cases if (answers := answers_to(case, opset, **options))]
            self.assertGreater(len(judged), count // 2, str(cases[0]))
            self.compare(judged, opset, dynamic and round_number % 2 == 1)
