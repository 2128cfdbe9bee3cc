"""ONNX Runtime's own ops, and ONNX's retired ones, against ONNX Runtime."""

from typing import Any

import ml_dtypes
import numpy as np
from oracles import Case, Constant, Differential, agree, by_runtime, load, model_of

import kiln


def microsoft(op: str, operands: list[Any], outputs: int = 1, **attributes: Any) -> Case:
    while operands[-1] is None:
        operands.pop()
    return Case(f"com.microsoft.{op}", operands, attributes, outputs)


class RuntimeOps(Differential):
    def against_runtime(self, draw: Any, count: int, dynamic: bool = True, opset: int = 21) -> None:
        self.check(draw, count, opset, dynamic, oracles=[by_runtime])

    def weight(self, *shape: int) -> Constant:
        return Constant(0.3 * self.noise(*shape))

    def bytes(self, *shape: int) -> Any:
        return self.between(0, 255, *shape).astype(np.uint8)

    def scales(self, *shape: int) -> Constant:
        return Constant(np.asarray(self.random.uniform(0.002, 0.01, shape), np.float32))

    def key_mask(self, queries: int, keys: int) -> Any:
        flags = self.between(0, 1, 2, queries, keys)
        flags[..., 0] = 1
        mask = self.pick(None, flags, flags[:, 0], self.between(1, keys, 2))
        return None if mask is None else np.ascontiguousarray(mask, np.int32)

    def test_matmul_on_codes_of_a_few_bits(self) -> None:
        def draw() -> Case:
            bits, block, depth = self.pick(2, 4, 4, 8), self.pick(16, 32), self.pick(32, 40, 96)
            blocks = -(-depth // block)
            zeros = self.pick(None, Constant(self.bytes(5, -(-blocks * bits // 8))))
            owners = None
            if bits == 4 and self.pick(True, False):
                zeros = self.pick(zeros, Constant(self.between(0, 15, 5, blocks).astype(np.float32)))
            if bits == 4 and (zeros is None or zeros.value.dtype == np.float32):
                owners = self.maybe(Constant(self.between(0, blocks - 1, blocks * block).astype(np.int32)))
            codes = Constant(self.bytes(5, blocks, block * bits // 8))
            operands = [
                self.noise(2, 3, depth),
                codes,
                self.scales(5, blocks),
                zeros,
                owners,
                self.maybe(self.weight(5)),
            ]
            return microsoft("MatMulNBits", operands, K=depth, N=5, bits=bits, block_size=block)

        self.against_runtime(draw, 8)

    def test_packed_zeros_mean_the_same_with_g_idx(self) -> None:
        """ONNX Runtime ignores them there, so it is given the same zeros as floats."""
        packed, owners = self.bytes(5, 2), Constant(self.between(0, 2, 96).astype(np.int32))
        floats = np.stack([packed & 15, packed >> 4], 2).reshape(5, 4)[:, :3].astype(np.float32)
        operands = [self.noise(2, 96), Constant(self.bytes(5, 3, 16)), self.scales(5, 3)]
        case, twin = (
            microsoft("MatMulNBits", [*operands, Constant(zeros), owners], K=96, N=5, bits=4, block_size=32)
            for zeros in (packed, floats)
        )
        self.compare([(case, [by_runtime(*model_of([twin], 21))])], 21)

    def test_matmul_on_bitsandbytes_codes(self) -> None:
        def draw() -> Case:
            operands = [self.noise(3, 24), Constant(self.bytes(5 * 12)), self.scales(8)]
            return microsoft("MatMulBnb4", operands, K=24, N=5, block_size=16, quant_type=self.pick(0, 1))

        self.against_runtime(draw, 4)

    def test_gather_from_blocks(self) -> None:
        def draw() -> Case:
            indices = self.between(-20, 19, 2, 3)
            if bits := self.pick(0, 0, 4, 8):
                zeros = self.maybe(Constant(self.bytes(20, -(-3 * bits // 8))))
                operands = [Constant(self.bytes(20, 6 * bits)), indices, self.scales(20, 3), zeros]
                return microsoft("GatherBlockQuantized", operands, bits=bits, block_size=16)
            dtype, least = self.pick((ml_dtypes.int4, -8), (ml_dtypes.uint4, 0))
            blocked = self.pick(0, 1)
            blocks = (2, 40) if blocked == 0 else (20, 3)
            codes, zeros = (
                Constant(self.between(least, least + 15, *shape).astype(dtype))
                for shape in ((20, 40), blocks)
            )
            operands = [codes, indices, self.scales(*blocks), self.maybe(zeros)]
            return microsoft(
                "GatherBlockQuantized",
                operands,
                block_size=16,
                quantize_axis=blocked,
                gather_axis=self.pick(0, 1),
            )

        self.against_runtime(draw, 7)

    def quantized_weight(self, *shape: int) -> list[Constant]:
        """Of 7 bits, since ONNX Runtime's sums of pairs saturate on a CPU without VNNI. Its LSTM takes
        only a zero point of 0."""
        parameters = (*shape[:-2], *self.pick((), shape[-1:]))
        zeros = np.full(parameters, self.between(-3, 3) if len(shape) == 2 else 0, np.int8)
        return [
            Constant(self.between(-60, 60, *shape).astype(np.int8)),
            self.scales(*parameters),
            Constant(zeros),
        ]

    def test_dynamically_quantized_products(self) -> None:
        def draw() -> Case:
            codes, scale, zero = self.quantized_weight(9, 6)
            bias = self.maybe(self.weight(6))
            if self.pick(True, False):
                return microsoft(
                    "DynamicQuantizeMatMul", [self.noise(2, 3, 9), codes, scale, self.maybe(zero), bias]
                )
            operands = [
                self.bytes(2, 3, 9),
                codes,
                self.scales().value,
                scale,
                np.array(100, np.uint8),
                zero,
                bias,
            ]
            return microsoft("MatMulIntegerToFloat", operands)

        self.against_runtime(draw, 5)

    def test_dynamically_quantized_lstm(self) -> None:
        def draw() -> Case:
            direction, count = self.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
            w, r = self.quantized_weight(count, 6, 20), self.quantized_weight(count, 5, 20)
            states = [self.maybe(self.noise(count, 2, 5)), self.maybe(self.noise(count, 2, 5))]
            operands = [
                self.noise(3, 2, 6),
                w[0],
                r[0],
                self.weight(count, 40),
                None,
                *states,
                None,
                *w[1:],
                *r[1:],
            ]
            return microsoft("DynamicQuantizeLSTM", operands, 3, hidden_size=5, direction=direction)

        self.against_runtime(draw, 2)

    def test_attention_with_its_projection(self) -> None:
        def draw() -> Case:
            past = self.pick(0, 5)
            cache = self.noise(2, 2, 2, past, 4) if past else None
            mask = self.pick(self.key_mask(3, 3 + past), self.key_mask(3, 3 + past), np.int32([3, 2, 0, 0]))
            attributes = {"num_heads": 2, "unidirectional": self.pick(0, 1), "scale": self.pick(0.0, 0.3)}
            if self.pick(True, False, False):
                codes, scale, zero = self.quantized_weight(7, 24)
                operands = [self.bytes(2, 3, 7), codes, self.weight(24), self.scales(), scale, mask]
                operands += [Constant(np.array(120, np.uint8)), zero, cache]
                return microsoft("QAttention", operands, 2 if past else 1, **attributes)
            widths = [8, 8, 8 if past else 12]
            bias = None if past else self.maybe(self.noise(self.pick(1, 2), 2, 3, 3))
            operands = [
                self.noise(2, 3, 7),
                self.weight(7, sum(widths)),
                self.weight(sum(widths)),
                mask,
                cache,
                bias,
            ]
            return microsoft("Attention", operands, 2 if past else 1, qkv_hidden_sizes=widths, **attributes)

        self.against_runtime(draw, 5)

    def test_multi_head_attention(self) -> None:
        def draw() -> Case:
            keys, past, is_split = self.pick((3, 0, False), (3, 5, False), (6, 0, False), (6, 0, True))
            k, v = (self.noise(2, 2, keys, 4) if is_split else self.noise(2, keys, 8) for _ in "kv")
            cache = [self.noise(2, 2, past, 4) if past else None for _ in "kv"]
            extras = [
                self.maybe(self.weight(24)),
                self.key_mask(3, keys + past),
                self.maybe(self.noise(1, 2, 3, keys + past)),
            ]
            causal = self.pick(0, 1) if keys == 3 else 0
            operands = [self.noise(2, 3, 8), k, v, *extras, *cache]
            return microsoft(
                "MultiHeadAttention", operands, 3 if past else 1, num_heads=2, unidirectional=causal
            )

        self.against_runtime(draw, 5)

    def test_one_causal_query_sees_every_key(self) -> None:
        def draw() -> Case:
            keys, past = self.pick((6, 0), (1, 4), (3, 2))
            operands = [self.noise(2, 1, 8), self.noise(2, keys, 8), self.noise(2, keys, 8), None, None, None]
            operands += [self.noise(2, 2, past, 4) if past else None for _ in "kv"]
            return microsoft("MultiHeadAttention", operands, 3 if past else 1, num_heads=2, unidirectional=1)

        self.against_runtime(draw, 3)

    def test_causal_queries_that_do_not_match_their_keys_are_refused(self) -> None:
        operands = [self.noise(1, length, 8) for length in (3, 6, 6)]
        case = microsoft("MultiHeadAttention", operands, num_heads=2, unidirectional=1)
        for dynamic in (False, True):
            model, feeds = model_of([case], 21, dynamic)
            with self.assertRaisesRegex(kiln.KilnError, "give a mask"):
                load(model).run(feeds)

    def test_the_domain_needs_no_import(self) -> None:
        model, feeds = model_of([microsoft("Gelu", [self.noise(4)])], 21)
        imports = [each for each in model.opset_import if each.domain != "com.microsoft"]
        del model.opset_import[:]
        model.opset_import.extend(imports)
        self.assertTrue(agree(list(load(model).run(feeds).values()), by_runtime(model, feeds)))

    def test_group_query_attention(self) -> None:
        def draw() -> Case:
            # A prompt, a step of rows with different pasts, and a second prompt.
            steps, lengths = self.pick((5, [5, 5]), (1, [7, 3]), (3, [7]))
            batch, total = len(lengths), max(lengths)
            qkv = [self.noise(batch, steps, heads * 16) for heads in (4, 2, 2)]
            qkv = self.pick(qkv, [np.concatenate(qkv, 2), None, None])
            cache = [self.noise(batch, 2, total - steps, 16) for _ in "kv"]
            rotates = self.pick(0, 1)
            tables = [self.weight(9, 8) if rotates else None for _ in "cs"]
            extras = [
                self.maybe(self.between(0, 4, batch, steps)) if rotates else None,
                self.maybe(self.noise(batch, 1, steps, total)),
                self.pick(None, None, self.weight(4)),
            ]
            operands = [*qkv, *cache, np.int32(lengths) - 1, np.array(total, np.int32), *tables, *extras]
            attributes = {
                "do_rotary": rotates,
                "rotary_interleaved": self.pick(0, 1),
                "softcap": self.pick(0.0, 2.0),
            }
            attributes |= {"local_window_size": self.pick(-1, 2), "smooth_softmax": self.pick(-1, -1, 1)}
            return microsoft("GroupQueryAttention", operands, 3, num_heads=4, kv_num_heads=2, **attributes)

        self.against_runtime(draw, 4)

    def test_a_first_prompt_counts_on_from_its_first_position(self) -> None:
        def draw() -> Case:
            qkv = [self.noise(2, 3, heads * 16) for heads in (2, 1, 1)]
            lengths = [np.int32([2, 2]), np.array(3, np.int32)]
            tables = [self.weight(9, 8) for _ in "cs"]
            operands = [*qkv, None, None, *lengths, *tables, self.between(0, 5, 2, 3)]
            return microsoft("GroupQueryAttention", operands, 3, num_heads=2, kv_num_heads=1, do_rotary=1)

        self.against_runtime(draw, 2)

    def test_rotary_embedding(self) -> None:
        def draw() -> Case:
            turned = self.pick(4, 8)
            ids = self.pick(self.between(0, 8, 2, 3), np.int64([2]))
            x = self.pick(self.noise(2, 3, 40), self.noise(2, 5, 3, 8))
            partly = {"rotary_embedding_dim": turned, "num_heads": 5} if turned < 8 else {}
            tables = [self.weight(9, turned // 2) for _ in "cs"]
            return microsoft("RotaryEmbedding", [x, ids, *tables], interleaved=self.pick(0, 1), **partly)

        self.against_runtime(draw, 5)

    def test_embedding_with_its_norm(self) -> None:
        def draw() -> Case:
            ids, segments = (
                self.between(0, 9, 2, 3).astype(np.int32),
                self.maybe(np.int32([[0, 0, 1], [0, 1, 1]])),
            )
            mask = self.maybe(np.int32([[1, 1, 0], [1, 0, 0]]))
            shapes = [(10, 8), (6, 8), None if segments is None else (2, 8), (8,), (8,)]
            if self.pick(True, False):
                tables = [shape and self.weight(*shape) for shape in shapes]
                places = self.maybe(self.between(0, 5, 2, 3).astype(np.int32))
                return microsoft("EmbedLayerNormalization", [ids, segments, *tables, mask, places], 3)
            tables = [shape and Constant(self.bytes(*shape)) for shape in shapes]
            scales = [shape and self.scales() for shape in shapes]
            zeros = [shape and Constant(np.array(self.between(100, 150), np.uint8)) for shape in shapes]
            return microsoft("QEmbedLayerNormalization", [ids, segments, *tables, mask, *scales, *zeros], 2)

        self.against_runtime(draw, 4)

    def test_quantized_where_and_pools_with_channels_last(self) -> None:
        def parameters() -> list[Constant]:
            return [self.scales(), Constant(np.array(self.between(100, 150), np.uint8))]

        def draw() -> Case:
            x = [self.bytes(2, 4, 5, 3), *parameters()]
            return self.pick(
                microsoft(
                    "QLinearWhere", [self.noise(5, 3) > 0, *x, self.bytes(3), *parameters(), *parameters()]
                ),
                microsoft("QLinearGlobalAveragePool", [*x, *parameters()], channels_last=1),
                microsoft("QLinearAveragePool", [*x, *parameters()], channels_last=1, kernel_shape=[2, 3]),
            )

        self.against_runtime(draw, 5)

    def test_retired_ops(self) -> None:
        def draw() -> Case:
            x, two = self.noise(2, 3, 8, 9), {"alpha": 0.7, "beta": -1.3}
            border = {"border": self.between(0, 3, 4).tolist()}
            op, attributes = self.pick(
                *(
                    ("Affine", two),
                    ("ScaledTanh", two),
                    ("ParametricSoftplus", two),
                    ("Scale", {"scale": 3.0}),
                ),
                *(("Crop", border), ("Crop", border | {"scale": [4, 5]})),
                ("ImageScaler", {"scale": 0.5, "bias": [1.0, -2.0, 3.0]}),
            )
            return Case(op, [x], attributes)

        self.against_runtime(draw, 12, opset=7)

    def test_ops_that_the_runtime_has_only_for_gpus(self) -> None:
        """Against ONNX's own ops on the operands that their definitions describe."""

        def standard(op: str, *operands: Any, **attributes: Any) -> Any:
            return by_runtime(*model_of([Case(op, list(operands), attributes)], 21))[0]

        x, skip, gain, bias, weight = (
            self.noise(2, 3, 5, 8),
            self.noise(2, 8),
            self.noise(8),
            self.noise(8),
            self.noise(4, 3, 3, 8),
        )
        total = x + skip[:, None, None] + bias
        normal, normal_total = (
            standard("GroupNormalization", np.moveaxis(image, 3, 1), gain, bias, num_groups=2)
            for image in (x, total)
        )
        biased = x[0] + bias
        convolved = standard("Conv", np.moveaxis(x, 3, 1), np.moveaxis(weight, 3, 1), pads=[1] * 4)
        expected = [
            (
                microsoft("GroupNorm", [x, gain, bias], groups=2, activation=1),
                [np.moveaxis(normal / (1 + np.exp(-normal)), 1, 3)],
            ),
            (
                microsoft("SkipGroupNorm", [x, gain, bias, skip, bias], 2, groups=2, activation=0),
                [np.moveaxis(normal_total, 1, 3), total],
            ),
            (microsoft("BiasSplitGelu", [x[0], bias]), [biased[..., :4] * standard("Gelu", biased[..., 4:])]),
            (microsoft("BiasAdd", [x[0], bias, x[1]]), [biased + x[1]]),
            (microsoft("NhwcConv", [x, Constant(weight)], pads=[1] * 4), [np.moveaxis(convolved, 1, 3)]),
        ]
        self.compare([(case, [answer]) for case, answer in expected], 21)
