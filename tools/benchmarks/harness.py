"""Runs contenders in turn, each in a process of its own so that neither's memory or settings touch the other's."""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from espnet_ext.common.parallel import cores

CACHE = Path(__file__).parent / ".cache"
_contender: dict[str, Any] = {}


class Contender(NamedTuple):
    """`run` is timed. `warm_up` defaults to `run`, and `evidence`, called last, to `run`'s last result."""

    run: Callable[[], Any]
    warm_up: Callable[[], Any] | None = None
    evidence: Callable[[], Any] | None = None


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="run only these contenders, beside ours and the peer")
    return parser


def _wait_for_gpu() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _set_up(make: Callable[[], Contender]) -> float:
    """Returns the seconds of the warm-up, which include compilation and graph capture."""
    sys.stdout = sys.stderr  # Some peers print as they load.
    contender = _contender["it"] = make()
    start = time.perf_counter()
    (contender.warm_up or contender.run)()
    _wait_for_gpu()
    return time.perf_counter() - start


def _time() -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    _contender["result"] = _contender["it"].run()
    _wait_for_gpu()
    return time.perf_counter() - start


def _finish() -> tuple[float, Any]:
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        peak = torch.cuda.max_memory_reserved()  # A graph's pool counts only as reserved.
    return peak / 1e9, (_contender["it"].evidence or (lambda: _contender["result"]))()


def in_own_process() -> ProcessPoolExecutor:
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        # The OpenBLAS in faiss's wheel takes a newer CPU for one of 2007, which would make that peer 4 times slower.
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def race(
    makers: Mapping[str, Callable[[], Contender]], args: argparse.Namespace, once: tuple[str, ...] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The figures, and each contender's evidence. Those in `once` are too slow to repeat."""
    names = [name for name in makers if name in ("ours", "peer") or not args.only or name in args.only]
    with ExitStack() as stack:
        processes = {name: stack.enter_context(in_own_process()) for name in names}
        warm_ups = {name: process.submit(_set_up, makers[name]).result() for name, process in processes.items()}
        times: dict[str, list[float]] = {name: [] for name in names}
        for number in range(args.rounds):
            for name in (name for name in names if number == 0 or name not in once):
                times[name].append(processes[name].submit(_time).result())
                print(f"round {number + 1}: {name} {times[name][-1]:.2f} s", file=sys.stderr)
        ends = {name: process.submit(_finish).result() for name, process in processes.items()}
    seconds = {name: statistics.median(own) for name, own in times.items()}
    figures = {
        "ratio": seconds["peer"] / seconds["ours"],
        "seconds": seconds,
        "runs": times,
        "warm_up_seconds": warm_ups,
        "memory_gb": {name: end[0] for name, end in ends.items()},
    }
    return figures, {name: end[1] for name, end in ends.items()}


def matmul_share(flops: float, seconds: float, device: str) -> dict[str, float]:
    """How near the work's own matrix products come to this machine's rate for one large product."""
    import torch

    from espnet_ext.common.compute import Compute, FrozenLinear

    compute, size = Compute.choose(device), 2048 if device == "cpu" else 8192
    x = torch.randn(size, size, device=device).to(compute.dtype)
    product, times = FrozenLinear(x, None, compute), []
    for _ in range(12):
        start = time.perf_counter()
        float(product(x)[0, 0])
        times.append(time.perf_counter() - start)
    rate = 2 * size**3 / min(times)
    return {"machine_gflops": rate / 1e9, "share_of_matmul_rate": flops / seconds / rate}


def report(args: argparse.Namespace, figures: dict[str, Any]) -> None:
    """Exits with 1 if the contenders' results don't agree."""
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    figures["hardware"] = {"cpu": cpu[0] if cpu else "unknown", "threads": cores()}
    if args.device == "cuda":
        import torch

        figures["hardware"] |= {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(rounded) if args.json else "\n".join(f"{key}: {value}" for key, value in rounded.items()))
    sys.exit(0 if figures["agree"] else 1)
