"""Capture against the steering-vectors package, on the same calls, model and dtype, each in its own process."""

import json
import sys
import time

from benchmarks import common

INSTRUCTION = "Check every edge case before you submit."


def run_side(side: str, recipe_path: str) -> None:
    """Prints the seconds from a loaded model and tokenizer to the finished result."""
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import editbuild
    import editbuild.capture.run
    from editbuild.traces.dataset import prepare
    from editbuild.traces.reading import read_traces

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(common.SMALL, dtype=torch.bfloat16),
        AutoTokenizer.from_pretrained(common.SMALL),
    )
    recipe, pairs = editbuild.Recipe.load(recipe_path), []
    for s in prepare(recipe, read_traces(recipe), tokenizer, 8192).part("fit"):
        for start in np.flatnonzero(s.starts):
            end = start + 1 + int(np.argmax(np.append(s.regions[start + 1 :], 0) <= 1))
            pairs.append((tokenizer.decode(s.teacher[: end + s.offset]), tokenizer.decode(s.plain[:end])))
    if side == "rival":
        from steering_vectors import train_steering_vector
    started = time.perf_counter()
    if side == "rival":
        train_steering_vector(model, tokenizer, pairs)
    else:
        editbuild.capture_statistics(recipe, common.fresh("capture"), model=model, tokenizer=tokenizer)
    print(json.dumps({"seconds": round(time.perf_counter() - started, 2), "calls": len(pairs)}))


def against_steering_vectors() -> None:
    for calls, tasks in ((16, 2), (10, 4), (1, 16)):
        records = [r for r in common.shortened_episodes(calls) if len(r["messages"]) > 2 * calls]
        keys = {
            "model": common.SMALL,
            "instruction": INSTRUCTION,
            "traces": [common.write_jsonl("capture.jsonl", records[:tasks])],
        }
        keys |= {"chat_template": "builtin:chatml", "split.tune": 0, "split.test": 0, "write.dose": 1}
        recipe, figures = common.write_recipe("capture", keys), {}
        for side in ("ours", "rival"):
            process = common.timed("-m", "benchmarks.capture", side, recipe)
            figures[side] = json.loads(process["output"][-1]) | {"peak_gb": process["peak_gb"]}
        common.report(
            f"capture, {calls} calls a task",
            figures | {"ratio": round(figures["rival"]["seconds"] / figures["ours"]["seconds"], 1)},
        )


def memory_against_calls() -> None:
    from examples.episodes import episodes
    from examples.random_models import random_model, save, small_config

    model = save(random_model(small_config("gemma4", hidden=256)), common.WORK / "memory-model")
    for rounds in (2, 20):
        records = [
            record | {"task_id": f"{record['task_id']}-{seed}"} for seed in range(rounds) for record in episodes(seed)
        ]
        keys = {"model": model, "instruction": INSTRUCTION, "traces": [common.write_jsonl("memory.jsonl", records)]}
        recipe = common.write_recipe("memory", keys | {"split.fit": len(records) - 2, "split.tune": 1, "split.test": 1})
        common.report(
            f"capture memory, {4 * len(records)} calls",
            common.command("capture", recipe, "--out", common.fresh("memory")),
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        run_side(*sys.argv[1:])
    else:
        against_steering_vectors()
        memory_against_calls()
