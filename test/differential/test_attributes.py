"""Every attribute of every op that Kiln takes, changed at random in ONNX's own examples of that op."""

import collections
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.test.case.node import collect_testcases
from oracles import ROUNDS, Arrays, Case, Constant, Differential, agree, answers_to, model_of
from workbench import SOURCE

Kind = onnx.defs.OpSchema.AttrType
RUNTIME_OPSET = 26  # The newest that ONNX Runtime takes.
ORDINARY_TYPES = {"bool", "float32", "int8", "int32", "int64", "uint8", "uint32"}

# Their values come from a generator of random numbers, or their attributes are graphs, tensors or formulas.
NOT_VARIED = {
    *("Bernoulli", "Dropout", "Constant", "ConstantOfShape", "Einsum", "If", "Loop", "Scan", "SequenceMap"),
    "TfIdfVectorizer",  # Its attributes are one table, which a change to one of them breaks.
}


def supported_ops() -> set[str]:
    return set(re.findall(r"^\| (\w+) \| \d+ \|", (SOURCE / "docs/operators.md").read_text(), re.MULTILINE))


def examples() -> Iterator[tuple[int, Case]]:
    """Those of one node on small tensors of ordinary types. Only float data stay inputs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Making ONNX's cases overflows on purpose.
        tests = collect_testcases(None)
    for test in tests:
        [node, *others] = test.model.graph.node
        inputs, outputs = test.data_sets[0]
        tensors = [*inputs, *outputs]
        if others or node.domain or not all(isinstance(value, np.ndarray | np.generic) for value in tensors):
            continue
        if any(value.dtype.name not in ORDINARY_TYPES or value.size > 5000 for value in tensors):
            continue
        given = dict(
            zip((value.name for value in test.model.graph.input), map(np.asarray, inputs), strict=True)
        )
        operands = [
            None
            if not name
            else given[name]
            if given[name].dtype.kind == "f" and i == 0
            else Constant(given[name])
            for i, name in enumerate(node.input)
        ]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        yield (
            test.model.opset_import[0].version,
            Case(node.op_type, operands, attributes, list(map(bool, node.output))),
        )


def is_valid(case: Case, opset: int) -> bool:
    try:
        onnx.shape_inference.infer_shapes(model_of([case], opset)[0], check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, ValueError):
        return False
    return True


class Attributes(Differential):
    def other_value(self, attribute: Any, seen: list[Any], current: Any) -> Any:
        if attribute.type == Kind.FLOAT:
            return float(self.random.uniform(0.1, 1.5))
        if attribute.type == Kind.INT:
            return (
                self.pick(*seen, -2, -1, 0, 1, 2)
                if "axis" in attribute.name
                else self.pick(*seen, 0, 1, 1, 2)
            )
        if attribute.type == Kind.STRING:
            return self.pick(*seen, *re.findall(r"""["'`](\w+)["'`]""", attribute.description), "")
        values = list(current or self.pick(*seen, []))
        if attribute.type == Kind.INTS and values:
            place = self.between(0, len(values) - 1)
            values[place] = max(
                values[place] + self.pick(-1, 1), min(values[place], 0 if attribute.name == "pads" else 1)
            )
            return self.pick(values, values[::-1], *seen)
        return values

    def variation(self, opset: int, cases: list[Case], attribute: Any) -> tuple[Case, list[Arrays]] | None:
        """One on which the oracles agree. One of them alone is often wrong about an odd value."""
        seen = [case.attributes[attribute.name] for case in cases if attribute.name in case.attributes]
        default = (
            helper.get_attribute_value(attribute.default_value) if attribute.default_value.type else None
        )
        for _ in range(12):
            case = self.pick(*cases)
            current = case.attributes.get(attribute.name, default)
            value = self.other_value(attribute, seen, current)
            value = value.encode() if isinstance(value, str) else value
            varied = Case(case.op, case.operands, {**case.attributes, attribute.name: value}, case.outputs)
            if value in (current, b"", []) or not is_valid(varied, opset):
                continue
            answers = answers_to(varied, opset)
            if len(answers) < 2 or not agree(*answers):
                continue
            # A word from the description may be no valid value, which the oracles then ignore.
            is_guess = isinstance(value, bytes) and value not in seen
            if not is_guess or not any(agree(answers[0], old) for old in answers_to(case, opset)):
                return varied, answers
        return None

    def test_each_attribute(self) -> None:
        by_op = collections.defaultdict(list)
        ops = supported_ops() - NOT_VARIED
        for opset, case in examples():
            if case.op in ops:
                by_op[case.op, min(opset, RUNTIME_OPSET)].append(case)
        by_opset, varied, missed = collections.defaultdict(list), set(), set()
        for (op, opset), cases in by_op.items():
            if not onnx.defs.has(op, opset):
                continue
            for name, attribute in sorted(onnx.defs.get_schema(op, opset).attributes.items()):
                found = [judged for _ in range(ROUNDS) if (judged := self.variation(opset, cases, attribute))]
                by_opset[opset] += found
                (varied if found else missed).add(f"{op}.{name}")
        for opset, judged in by_opset.items():
            if judged:
                self.compare(judged, opset)
        print(f"{len(varied)} varied; the oracles agree on no other value of {sorted(missed - varied)}")
        self.assertGreater(len(varied), 0.7 * len(varied | missed))
