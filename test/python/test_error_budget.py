"""A network that magnifies rounding stays within the bound, and still uses Winograd."""

import numpy as np
import onnx
from layers import Compiled, filters, network
from workbench import Workbench, noise


class ErrorBudget(Workbench):
    def test_a_deep_plain_stack(self) -> None:
        depth, x = 22, noise(1, 32, 30, 30)
        nodes = "r0 = Identity(x)"
        for i in range(depth):
            nodes += f"""  c{i} = Conv<pads = [1, 1, 1, 1]>(r{i}, w{i})
                n{i} = InstanceNormalization(c{i}, ones, zeros)  r{i + 1} = Relu(n{i})"""
        weights = {f"w{i}": filters(32, 32, 3, 3, seed=i) for i in range(depth)}
        weights |= {"ones": np.ones(32, np.float32), "zeros": np.zeros(32, np.float32)}
        model = network(x, f"{nodes}  y = Identity(r{depth})", **weights)
        self.assertGreater(Compiled(model).count("winograd"), depth // 2)
        onnx.save(model, "deep.onnx")
        self.shell("kiln verify deep.onnx")
