"""Default builds on one CUDA GPU. `python -m benchmarks.gpu [CASE ...]`.

The 31B has its full shape in w4a16, and RANDOM weights, so only its times and memory mean anything. It needs 25 GB
of disk.
"""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import common

# isort: split
import torch

import editbuild
from benchmarks import catalogue
from benchmarks.full_shape import long_calls, write_checkpoint
from examples.episodes import episodes

SMALL_GPU_BYTES = 23e9  # what a card of 24 GB has free


def measured(name: str, run: Callable[[], object], held_back: int = 0) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    run()
    peak = (torch.cuda.max_memory_reserved() - held_back) / 1e9
    figures = {"seconds": round(time.perf_counter() - began, 1), "peak_gpu_gb": round(peak, 1)}
    common.report(name, figures | {"gpu": torch.cuda.get_device_name()})


def build_31b(name: str, records: list, held_back: int = 0) -> Path:
    keys = {"model": write_checkpoint(60), "instruction": "Check every edge case."}
    # A fixed dose, since an edit of random weights may not help, and would then be refused.
    keys |= {"traces": [common.write_jsonl("gpu.jsonl", records)], "write.dose": 1}
    recipe, out = common.write_recipe("gpu", keys), common.fresh("gpu")
    common.report(f"{name}: tokens", editbuild.inspect(recipe)["tokens"])
    measured(f"{name}: build", lambda: editbuild.build(recipe, out), held_back)
    return out


def whole_gpu() -> None:
    build = build_31b("31B", episodes())
    measured("31B: probe", lambda: editbuild.probe(build))
    measured("31B: try, 32 tokens an arm", lambda: editbuild.try_prompts(build, "Fix the parser.", max_tokens=32))


def small_gpu() -> None:
    """The rest of the GPU is filled first."""
    gc.collect()
    torch.cuda.empty_cache()
    filler = torch.empty(max(0, int(torch.cuda.mem_get_info()[0] - SMALL_GPU_BYTES)), dtype=torch.uint8, device="cuda")
    build_31b("31B in 24 GB, calls of 16,000 tokens", long_calls(6), filler.nbytes)


def smollm2() -> None:
    """Real weights, on the travel task."""
    travel = catalogue.task("travel")
    recipe, out = common.write_recipe("gpu", travel.keys), common.fresh("gpu")
    measured("SmolLM2-1.7B: build", lambda: editbuild.build(recipe, out))
    tried = editbuild.try_prompts(out, travel.test.rows, max_tokens=travel.test.answer_tokens)
    common.report("SmolLM2-1.7B: scores", {arm: tried[arm]["pass_rate"] for arm in ("prompted", "edit")})


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device")
    for case in sys.argv[1:] or ("whole_gpu", "small_gpu", "smollm2"):
        globals()[case]()
