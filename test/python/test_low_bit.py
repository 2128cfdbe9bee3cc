"""Which dequantized weights stay packed."""

from typing import Any

import ml_dtypes
import numpy as np
from workbench import Workbench, noise, parse

import kiln

DEPTH, COLUMNS = 200, 130


class DequantizedWeights(Workbench):
    def implementations(
        self, dtype: Any, axis: int, block: int, zeros: bool, transposed: bool = False
    ) -> str:
        """Checks x times a weight with blocks along `axis`, or with none a scale for each index."""
        shape = [COLUMNS, DEPTH] if transposed else [DEPTH, COLUMNS]
        blocks = (
            [-(-size // block) if i == axis else size for i, size in enumerate(shape)]
            if block
            else [shape[axis]]
        )
        limits, random = ml_dtypes.iinfo(dtype), np.random.default_rng(0)
        q, z = (random.integers(limits.min, limits.max + 1, sizes) for sizes in (shape, blocks))
        s, x = noise(*blocks), noise(3, DEPTH, seed=1)
        graph = f"""(float[n, {DEPTH}] x) => (float[n, {COLUMNS}] y) {{
            w = DequantizeLinear <axis = {axis}, block_size = {block}> (q, s{", z" * zeros})
            y = Gemm <transB = {int(transposed)}> (x, w)
        }}"""
        model = parse(graph, q=q.astype(dtype), s=s, z=z.astype(dtype))
        model.opset_import[0].version = 25

        def spread(values: Any) -> Any:
            return (
                values.take(np.arange(shape[axis]) // block, axis)
                if block
                else np.expand_dims(values, 1 - axis)
            )

        weight = (q - spread(z) * zeros) * spread(s)
        expected = x @ (weight.T if transposed else weight)
        with kiln.load(kiln.compile(model, "low_bit.so")) as module:
            error = module.run({"x": x})["y"] - expected
            self.assertLess(np.linalg.norm(error), 1e-5 * np.linalg.norm(expected))
            return " ".join(kernel["impl"] for kernel in module.metadata["kernels"])

    def test_blocks_along_the_sum_stay_packed(self) -> None:
        for case in (
            (ml_dtypes.int4, 0, 32, False),
            (ml_dtypes.uint4, 1, 16, True, True),
            (ml_dtypes.int2, 0, 64, True),
            (ml_dtypes.int4, 1, 0, True),
            (np.int8, 0, 32, True),
        ):
            self.assertEqual(self.implementations(*case), "cpu.matmul.low_bit", case)

    def test_the_others_become_floats(self) -> None:
        for case in ((ml_dtypes.int4, 1, 32, True), (ml_dtypes.uint4, 0, 6, False), (np.uint8, 1, 0, True)):
            self.assertEqual(self.implementations(*case), "cpu.matmul.packed", case)


class ReorderedBlocks(Workbench):
    def test_each_row_takes_the_scale_and_the_packed_zero_of_its_block(self) -> None:
        random = np.random.default_rng(0)
        q, z = (random.integers(0, 256, shape).astype(np.uint8) for shape in ((5, 3, 8), (5, 2)))
        s, g, x = noise(5, 3), random.integers(0, 3, 48).astype(np.int32), noise(2, 40, seed=1)
        graph = """(float[2, 40] x) => (float[2, 5] y) {
            y = com.microsoft.MatMulNBits <K = 40, N = 5, bits = 4, block_size = 16> (x, q, s, z, g) }"""
        model = parse(graph, q=q, s=s, z=z, g=g)
        model.opset_import.add(domain="com.microsoft", version=1)
        codes, zeros = (np.stack([each & 15, each >> 4], -1).reshape(5, -1).astype(float) for each in (q, z))
        weight = ((codes - zeros[:, g]) * s[:, g])[:, :40]
        with kiln.load(kiln.compile(model, "reordered.so")) as module:
            np.testing.assert_allclose(module.run({"x": x})["y"], x @ weight.T, atol=1e-4)
