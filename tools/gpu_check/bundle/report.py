"""Results as text: a line for each as it comes, and tables in Markdown at the end."""

from collections.abc import Sequence

from isolation import Record

SLOWEST_KERNELS_SHOWN = 3
# Kiln's precision and PyTorch's. The second pair is the default of each.
PAIRS = (("fp32", "fp32"), ("fp32", "tf32"), ("tf32", "tf32"), ("fp16", "fp16"))
GPU_COLUMNS = ("Case", "Kiln in", "PyTorch in", "Kiln", "Eager", "Speed-up", "torch.compile", "Speed-up")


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

    def cells(case: str, ours: str, *others: Sequence[str]) -> list[str]:
        """Each of the others is the fastest of some jobs."""
        own = times.get((case, ours))
        row = [f"{own:.3f}" if own else ""]
        for jobs in others:
            other = min((times[case, job] for job in jobs if (case, job) in times), default=None)
            row += [f"{other:.3f}" if other else "", f"{other / own:.2f}" if own and other else ""]
        return row

    gpu: list[Sequence[str]] = [GPU_COLUMNS]
    cpu: list[Sequence[str]] = [("Case", "Threads", "Kiln", "ONNX Runtime", "Speed-up")]
    for case in dict.fromkeys(case for case, _ in times):
        for ours, theirs in PAIRS:
            eager = f"pytorch {theirs}", f"pytorch fused {theirs}"
            row = cells(case, f"cuda {ours}", eager, [f"torch.compile {theirs}"])
            gpu += [(case, ours, theirs, *row)] if any(row) else []
        for threads in sorted(
            {each["threads"] for each in results if each["case"] == case and "threads" in each}
        ):
            cpu.append(
                (case, str(threads), *cells(case, f"kiln on {threads}", [f"onnxruntime on {threads}"]))
            )
    return markdown(gpu) + markdown(cpu)
