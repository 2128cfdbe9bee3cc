"""Denormal numbers: flushed where they are slow and count for nothing, and kept where they matter."""

import numpy as np
from workbench import Workbench, needs_x86, noise, parse

import kiln

TINY = np.float32(1e-40)


class Denormals(Workbench):
    @needs_x86
    def test_products_take_them_for_zero_on_every_thread_and_only_within_a_run(self) -> None:
        for graph, shape, weight in (
            ("(float[512, 64] x) => (float[512, 64] y) { y = MatMul(x, w) }", (512, 64), noise(64, 64)),
            (
                "(float[1, 8, 64, 64] x) => (float[1, 8, 62, 62] y) { y = Conv(x, w) }",
                (1, 8, 64, 64),
                noise(8, 8, 3, 3),
            ),
        ):
            kiln.compile(parse(graph, w=weight), "product.so")
            for threads in (1, 3):
                self.assertFalse(
                    kiln.load("product.so", threads=threads).run({"x": np.full(shape, TINY)})["y"].any()
                )
        self.assertGreater(TINY * np.float32(2), 0)

    def test_other_kernels_keep_them(self) -> None:
        graph = "(float[64, 64] x) => (float[64, 64] y, float[64, 64] z) { y = MatMul(x, w)  z = Log(x) }"
        module = kiln.load(kiln.compile(parse(graph, w=noise(64, 64)), "log.so"))
        np.testing.assert_allclose(
            module.run({"x": np.full((64, 64), TINY)})["z"], np.log(float(TINY)), rtol=1e-6
        )
