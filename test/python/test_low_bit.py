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
        """Compiles and checks x times a weight with blocks along `axis`, or with none a scale for each index."""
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
