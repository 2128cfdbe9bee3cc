"""The ops whose attributes act together, on odd sizes, with all of them drawn at once."""

import re
from typing import Any

import ml_dtypes
import numpy as np
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS
from oracles import Case, Constant, Differential, answers_to, by_reference, load, model_of

import kiln


def longs(*values: int) -> Constant:
    return Constant(np.array(values, np.int64))


class Combinations(Differential):
    def test_resize(self) -> None:
        def draw() -> Case:
            transform = self.pick(
                *(
                    "half_pixel",
                    "half_pixel_symmetric",
                    "pytorch_half_pixel",
                    "asymmetric",
                    "tf_crop_and_resize",
                ),
                *("align_corners", "align_corners"),
            )
            attributes = {
                "mode": self.pick("nearest", "linear", "cubic"),
                "coordinate_transformation_mode": transform,
            }
            if attributes["mode"] == "nearest":
                attributes["nearest_mode"] = self.pick(
                    "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
                )
            else:
                attributes |= {"exclude_outside": self.pick(0, 1), "antialias": self.pick(0, 0, 1)}
            roi = (
                Constant(np.float32([0, 0, 0.125, -0.25, 1, 1, 0.875, 0.75])) if "crop" in transform else None
            )
            x = self.noise(1, 1, self.between(4, 9), self.between(4, 9))
            if self.pick(True, True, False):
                scales = np.float32(
                    [1, 1, *(self.pick(0.25, 0.5, 0.625, 0.75, 1.125, 1.5, 2, 2.25) for _ in "hw")]
                )
                return Case("Resize", [x, roi, Constant(scales)], attributes)
            return Case("Resize", [x, roi, None, longs(1, 1, *self.between(1, 13, 2))], attributes)

        self.check(draw, 16, opset=19)

    def test_attention(self) -> None:
        def draw() -> Case:
            heads, key_heads = self.pick((2, 2), (4, 2), (3, 1))
            queries, keys, past = self.between(1, 4), self.between(2, 5), self.pick(0, 0, 3)
            q, k, v = (
                self.noise(2, heads, queries, 8),
                self.noise(2, key_heads, keys, 8),
                self.noise(2, key_heads, keys, 6),
            )
            shape = (*self.pick((), (2, 1), (2, heads)), queries, keys + past)
            flags = self.random.random(shape) < 0.5  # Which leaves some rows with no key.
            mask = self.pick(None, flags, np.where(flags, self.noise(*shape), np.float32(-np.inf)))
            cache = (
                [self.noise(2, key_heads, past, 8), self.noise(2, key_heads, past, 6)]
                if past
                else [None, None]
            )
            lengths = None if past else self.maybe(self.between(0, keys, 2))
            attributes: dict[str, Any] = {
                "is_causal": self.pick(0, 1),
                "softcap": self.pick(0.0, 1.5),
                "qk_matmul_output_mode": self.pick(1, 2, 3),
            }
            if self.pick(True, False):
                attributes |= {
                    "left_window_size": self.pick(-1, 0, 2),
                    "right_window_size": self.pick(-1, 0, 1),
                }
            outputs = [True, past > 0, past > 0, True]
            return Case("Attention", [q, k, v, mask, *cache, lengths], attributes, outputs)

        self.check(draw, 7, opset=25, oracles=[by_reference])

    def window(self, rank: int) -> dict[str, Any]:
        kernel = self.between(1, 3, rank)
        attributes = {"kernel_shape": kernel.tolist(), "strides": self.between(1, 3, rank).tolist()}
        if self.pick(True, False, False):
            return attributes | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        pads = [self.between(0, size - 1) for size in [*kernel, *kernel]]
        return attributes | {"pads": pads, "dilations": self.between(1, 2, rank).tolist()}

    def test_pools(self) -> None:
        def draw() -> Case:
            op, rank = self.pick("MaxPool", "AveragePool", "LpPool"), self.pick(1, 2)
            attributes = self.window(rank)
            if "pads" in attributes:
                attributes["ceil_mode"] = self.pick(0, 1)
            elif attributes["auto_pad"] != "VALID":
                # A longer stride makes the padding negative, which each oracle takes in a way of its own.
                attributes["strides"] = np.minimum(attributes["strides"], attributes["kernel_shape"]).tolist()
            if op == "AveragePool":
                attributes["count_include_pad"] = self.pick(0, 1)
            return Case(op, [self.noise(1, 2, *self.between(5, 9, rank))], attributes)

        self.check(draw, 10, opset=22)

    def test_convs(self) -> None:
        def draw() -> Case:
            op, rank, groups = self.pick("Conv", "ConvTranspose"), self.pick(1, 2), self.pick(1, 2)
            attributes = self.window(rank)
            # With gaps between the taps, ONNX Runtime's output is shorter than SAME demands. Only the
            # reference can judge then, and it takes no groups.
            has_gaps = np.less(attributes["kernel_shape"], attributes["strides"]).any()
            if op == "ConvTranspose" and has_gaps and attributes.get("auto_pad", "").startswith("SAME"):
                groups = 1
            attributes["group"] = groups
            if op == "ConvTranspose" and "pads" in attributes:
                attributes["output_padding"] = [
                    self.between(0, stride - 1) for stride in attributes["strides"]
                ]
            weight = Constant(self.noise(4, 4 // groups, *attributes["kernel_shape"]))
            return Case(
                op, [self.noise(1, 4, *self.between(5, 9, rank)), weight, Constant(self.noise(4))], attributes
            )

        self.check(draw, 6, opset=22, dynamic=False)

    def test_blocks_of_low_bit_weights(self) -> None:
        def draw() -> Case:
            dtype = self.pick(ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2)
            shape, axis, block = (
                [self.between(5, 21), self.between(5, 9)],
                self.pick(0, 0, 1),
                self.pick(2, 4),
            )
            blocks = [-(-size // block) if i == axis else size for i, size in enumerate(shape)]
            codes, zeros = (
                Constant(
                    self.between(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max, *sizes).astype(dtype)
                )
                for sizes in (shape, blocks)
            )
            operands = [codes, Constant(self.noise(*blocks)), self.maybe(zeros)]
            return Case("DequantizeLinear", operands, {"axis": axis, "block_size": block})

        self.check(draw, 10, 25)

    def test_gguf_blocks(self) -> None:
        judged = []
        for name, kind in GGUF_FORMATS.items():
            elements, size = GGUF_BLOCK_SIZES[kind]
            packed = self.between(0, 255, 6 * size).astype(np.uint8)
            # Then no scale is an infinity or a NaN, and every bit of the codes still varies.
            packed[packed & 0x7C == 0x7C] ^= 0x44
            case = Case("DequantizePacked", [packed], {"format": name, "shape": [3, 2 * elements]})
            if re.match("gguf:iq[123]", name):
                self.assertRaisesRegex(kiln.CompileError, f"'{name}' is not", load, model_of([case], 29)[0])
            else:
                judged.append((case, answers_to(case, 29)))
        self.assertEqual(len(judged), 20)
        self.compare(judged, 29)

    def test_slices(self) -> None:
        def bound() -> int:
            return int(self.pick(*self.between(-9, 9, 6), -(2**63), 2**63 - 1, 2**31 - 1))

        def draw() -> Case:
            operands = [longs(bound()), longs(bound()), longs(0), longs(self.pick(1, 1, 1, 2, 3, -1, -2))]
            operands = [
                self.pick(operand, operand, operand.value) if i < 2 else operand
                for i, operand in enumerate(operands)
            ]
            return Case("Slice", [self.noise(self.between(0, 7)), *operands])

        self.check(draw, 40, opset=21)

    def test_recurrent_layers(self) -> None:
        def draw() -> Case:
            op, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
            direction = self.pick("forward", "reverse", "bidirectional")
            count = 2 if direction == "bidirectional" else 1
            attributes: dict[str, Any] = {
                "direction": direction,
                "hidden_size": 5,
                "clip": self.pick(0.7, 100.0),
            }
            if op != "RNN":
                attributes["linear_before_reset" if op == "GRU" else "input_forget"] = self.pick(0, 1)
            if op == "GRU":
                attributes |= {"activations": ["HardSigmoid", "LeakyRelu"] * count}
                attributes |= {"activation_alpha": [0.3, 0.1] * count, "activation_beta": [0.4] * count}
            weights = [
                Constant(0.4 * self.noise(count, *shape))
                for shape in ((5 * gates, 3), (5 * gates, 5), (10 * gates,))
            ]
            lengths = self.maybe(np.int32([4, 2]))
            return Case(op, [self.noise(4, 2, 3), *weights, lengths, self.noise(count, 2, 5)], attributes, 2)

        self.check(draw, 3, opset=22)
