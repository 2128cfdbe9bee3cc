"""Runs the named modules on noise. It imports no PyTorch, which is slow to start under a sanitizer."""

import sys

import numpy as np

import kiln

if __name__ == "__main__":
    for path in sys.argv[1:]:
        with kiln.load(path) as module:
            (port,) = module.inputs
            shape = [int(size) for size in port.shape]
            module.run({port.name: np.random.default_rng(0).standard_normal(shape, np.float32)})
