"""Times Kiln, eager PyTorch, torch.compile and ONNX Runtime, from the same input to the same output."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from checks import bound_of, load_variant
from eager import MODEL_BOUNDS, Network, Sample, allow_tf32, arrays_of, device, network, sample_of
from isolation import Record
from torch import Tensor
from workspace import Workspace

import kiln

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def host_times(run: Callable[[], object]) -> Iterator[float]:
    while True:
        start = time.perf_counter()
        run()
        yield (time.perf_counter() - start) * 1000


def gpu_times(run: Callable[[], object]) -> Iterator[float]:
    """Each run finds the L2 cache full of something else, and is queued before the GPU gets to it."""
    batch, head_start_cycles = 5, 4_000_000
    filler = torch.zeros(2 * torch.cuda.get_device_properties(device()).L2_cache_size // 4, device=device())
    while True:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(batch)]
        torch.cuda._sleep(head_start_cycles)
        for start, end in events:
            filler.sum()  # Writing would leave the run with lines to write back.
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        yield from (start.elapsed_time(end) for start, end in events)


def median_ms(times: Iterator[float]) -> float:
    warm_up, fewest, most, enough_ms = 2, 5, 40, 100
    seen: list[float] = []
    while len(seen) < fewest or (len(seen) < most and sum(seen) < enough_ms):
        seen.append(next(times))
    return statistics.median(seen[warm_up:])


def device_ms(run: Callable[[], object]) -> float:
    return median_ms(gpu_times(run) if device().type == "cuda" else host_times(run))


def time_module(case: Record, variant: Record, space: Workspace) -> Iterator[Record]:
    path, sample = space.module(case, variant), sample_of(case, space)
    with space.gpu(alone=False):
        module, sample = load_variant(path), sample.on_device()
    with module, space.gpu(alone=True):
        y = sample.blank()
        binding = module.bind({"input": sample.x}, {"output": y})
        result: Record = {"ms": device_ms(binding.run)} | sample.verdict(y, bound_of(case, variant))
        result["kernels"] = [
            {"name": kernel["name"], "impl": kernel["impl"], "config": kernel["config"], "ms": ms}
            for kernel, ms in zip(module.metadata["kernels"], binding.profile(), strict=True)
        ]
    yield result


def time_network(run: Network, sample: Sample) -> Record:
    """As a CUDA graph, which a module is too. The error shows that strict fp32 was strict."""
    result = {"verdict": "ok", "error": sample.error_of(run(sample.x))}
    if device().type != "cuda":
        return result | {"ms": device_ms(partial(run, sample.x))}
    # A capture must find cuDNN's and cuBLAS's workspaces made, by a run on its own stream.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(sample.x)
        stream.synchronize()
        graph.capture_begin()
        run(sample.x)
        graph.capture_end()
    return result | {"ms": device_ms(graph.replay)}


@cache
def rehearse_fused_convs() -> Any:
    """They exist only in cuDNN. The kernels last as long as what this returns."""

    def conv_add_relu(x: Tensor, w: Tensor, z: Any, alpha: float, bias: Tensor, *shape: Any) -> Tensor:
        return torch.relu(torch.convolution(x, w, bias, *shape[:3], False, [0], shape[3]) + alpha * z)

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_add_relu", conv_add_relu, "CPU")
    library.impl("cudnn_convolution_relu", lambda x, w, *rest: conv_add_relu(x, w, 0, 1, *rest), "CPU")
    return library


def time_baselines(case: Record, precision: str, space: Workspace) -> Iterator[Record]:
    """Eager PyTorch in its faster layout, with and without cuDNN's fused convs; then torch.compile."""
    sample, weights = sample_of(case, space), arrays_of(case, space)
    dtype = torch.float16 if precision == "fp16" else torch.float32
    layouts = {torch.contiguous_format, CHANNELS_LAST.get(sample.x.ndim, torch.contiguous_format)}
    torch.backends.cudnn.benchmark = True
    allow_tf32(precision == "tf32")
    if device().type != "cuda":
        rehearse_fused_convs()
    with space.gpu(alone=False):
        sample = sample.on_device()
        networks = {layout: network(case["code"], weights, dtype, layout) for layout in layouts}
    with space.gpu(alone=True):
        results = {layout: time_network(run, sample) for layout, run in networks.items()}
    layout = min(layouts, key=lambda layout: results[layout]["ms"])
    yield results[layout] | {"job": f"pytorch {precision}", "message": str(layout)}

    if "fused_code" in case:
        with space.gpu(alone=True):
            try:
                fused = time_network(network(case["fused_code"], weights, dtype, layout), sample)
            except RuntimeError as error:
                fused = {"verdict": "skipped", "message": f"cuDNN cannot fuse it: {error}"}
        yield fused | {"job": f"pytorch fused {precision}"}

    with ExitStack() as turn:

        def compile_then_wait(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
            """The first run autotunes, so it belongs to the turn."""
            compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)
            turn.enter_context(space.gpu(alone=True))
            return compiled

        torch.compiler.reset()
        run = torch.compile(networks[layout], backend=compile_then_wait, fullgraph=True, dynamic=False)
        result = time_network(run, sample)
    yield result | {"job": f"torch.compile {precision}"}


def time_on_cpu(case: Record, engine: str, threads: int, space: Workspace) -> Iterator[Record]:
    sample = sample_of(case, space)
    x, y = sample.x.numpy(), sample.blank()
    if engine == "kiln":
        with kiln.load(space.module(case, case["cpu_variant"]), threads=threads) as module:
            ms = median_ms(host_times(module.bind({"input": x}, {"output": y}).run))
    elif importlib.util.find_spec("onnxruntime") is None:
        yield {"verdict": "skipped", "message": "onnxruntime is not installed"}
        return
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        model = space.unpacked(case["model"])
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        binding = session.io_binding()
        binding.bind_cpu_input("input", x)
        binding.bind_output("output", "cpu", 0, x.dtype, y.shape, y.data_ptr())
        ms = median_ms(host_times(partial(session.run_with_iobinding, binding)))
    yield sample.verdict(y, MODEL_BOUNDS["fp32"]) | {"ms": ms, "threads": threads}
