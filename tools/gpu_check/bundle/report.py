"""Results as text: a line for each as it comes, and tables in Markdown at the end."""

from collections.abc import Sequence

from isolation import Record

SLOWEST_KERNELS_SHOWN = 3
FP32_COLUMNS = ("Kiln fp32", "PyTorch fp32", "Speed-up", "PyTorch TF32", "Speed-up")
FP16_COLUMNS = ("Kiln fp16", "PyTorch fp16", "Speed-up")


def line_of(result: Record) -> str:
    line = f"{result['verdict']:8}{result['case']:22}{result['job']:44}"
    if "error" in result:
        line += f"error {result['error']:.1e}"
    if "ms" in result:
        line += f"{result['ms']:10.3f} ms"
    line = f"{line} {result.get('message', '')}".rstrip()
    for kernel in sorted(result.get("kernels", []), key=lambda kernel: -kernel["ms"])[:SLOWEST_KERNELS_SHOWN]:
        line += f"\n{kernel['ms']:16.3f} ms  {kernel['name']}  {kernel['impl']}  {kernel['config']}"
    return line


def markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) + "\n" if rows[1:] else ""


def tables_of(results: Sequence[Record]) -> str:
    """In milliseconds. A wrong answer has no time."""
    times = {
        (each["case"], each["job"]): each["ms"]
        for each in results
        if each["verdict"] == "ok" and "ms" in each
    }

    def cells(case: str, ours: str, *others: str) -> list[str]:
        own = times.get((case, ours))
        row = [f"{own:.3f}" if own else ""]
        for other in (times.get((case, job)) for job in others):
            row += [f"{other:.3f}" if other else "", f"{other / own:.2f}" if own and other else ""]
        return row

    gpu: list[Sequence[str]] = [("Case", *FP32_COLUMNS, *FP16_COLUMNS)]
    cpu: list[Sequence[str]] = [("Case", "Threads", "Kiln", "ONNX Runtime", "Speed-up")]
    for case in dict.fromkeys(case for case, _ in times):
        row = cells(case, "cuda fp32", "pytorch fp32", "pytorch tf32")
        row += cells(case, "cuda fp16", "pytorch fp16")
        gpu += [(case, *row)] if any(row) else []
        for threads in sorted(
            {each["threads"] for each in results if each["case"] == case and "threads" in each}
        ):
            cpu.append((case, str(threads), *cells(case, f"kiln on {threads}", f"onnxruntime on {threads}")))
    return markdown(gpu) + markdown(cpu)
