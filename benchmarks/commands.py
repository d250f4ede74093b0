"""Whole-process times of the remaining commands, and the same jobs through the API in a warm process."""

import time
from collections.abc import Callable
from functools import partial

from benchmarks import common

# isort: split
import editbuild


def both(name: str, arguments: list[object], call: Callable[[], object]) -> None:
    figures = common.command(*arguments, codes=(0, 1))
    started = time.perf_counter()
    call()
    common.report(name, figures | {"api_seconds": round(time.perf_counter() - started, 2)})


def main() -> None:
    for function in editbuild.__all__:
        getattr(editbuild, function)
    data, keys = common.data(), {"model": common.SMALL, "instruction": "Be brief.", "chat_template": "builtin:chatml"}
    folder = common.fresh("commands")
    options = ["--model", "m", "--instruction", "i", "--traces", "t"]
    both("init", ["init", folder / "a.toml", *options], partial(editbuild.init, folder / "b.toml", "m", "i", ["t"]))
    for size, traces in (("2 episodes", data / "traces/atif"), ("every real log", data / "traces")):
        recipe = common.write_recipe("commands", keys | {"traces": [traces]})
        both(f"inspect, {size}", ["inspect", recipe], partial(editbuild.inspect, recipe))
    for count in (100, 100_000):
        edit, reference = (
            common.write_jsonl(f"results-{k}.jsonl", [{"id": n, "passed": n % k > 0} for n in range(count)])
            for k in (2, 3)
        )
        both(
            f"compare, {count} tasks",
            ["compare", "--edit", edit, "--reference", reference],
            partial(editbuild.compare, edit, [reference]),
        )
    questions = [record["question"] for record in common.read_jsonl(data / "prompts/gsm8k_test.jsonl")]
    for count in (12, 48):
        traces, out = common.write_jsonl("questions.jsonl", questions[:count]), common.fresh("commands")
        recipe = common.write_recipe(
            "commands", keys | {"instruction": "Explain it like a pirate would.", "traces": [traces]}
        )
        common.report(f"build, {count} prompts", common.command("build", recipe, "--out", out))
        both(f"build again, {count} prompts", ["build", recipe, "--out", out], partial(editbuild.build, recipe, out))
        both(f"probe, {count} prompts", ["probe", out], partial(editbuild.probe, out))
        both(
            f"verify, {count} prompts",
            ["verify", out, "--sha", "--rebuild"],
            partial(editbuild.verify, out, True, True),
        )
        asked = common.write_jsonl("asked.jsonl", questions[-(count // 12) :])
        both(
            f"try, {count // 12} prompts",
            ["try", out, "--prompts", asked, "--max-tokens", 48],
            partial(editbuild.try_prompts, out, asked, max_tokens=48),
        )


if __name__ == "__main__":
    main()
