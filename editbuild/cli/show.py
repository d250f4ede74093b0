"""Results on the terminal. Text from users is never read as markup or as control codes."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from editbuild.evaluate import tables

if TYPE_CHECKING:
    from editbuild.api import Build

_COLOURS = {
    "prompt": "dim",
    "earlier": "dim green",
    "syntax": "magenta",
    "call": "blue",
    "thought": "yellow",
    "reply": "yellow",
}
_SPAN_CHARS, _SPANS = 240, 14


def _inert(text: str) -> str:
    return "".join(c if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else repr(c)[1:-1] for c in text)


def line(text: str = "") -> None:
    print(_inert(text))


def _blocks(blocks: list[tables.Block]) -> None:
    for block in blocks:
        if isinstance(block, str):
            line(block)
            continue
        rows = [block.header, *block.rows]
        widths = [max(map(len, column)) for column in zip(*rows)]
        line("\n".join(["", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]))


def started(recipe: Path) -> None:
    line(f"wrote {recipe}\nnext: editbuild inspect {shlex.quote(str(recipe))}")


def _sample(sample: dict[str, Any], on: str) -> None:
    from rich.console import Console
    from rich.text import Text

    console, text = Console(soft_wrap=True), Text(_inert(f"\ntask {sample['task']}:\n"))
    for span in sample["spans"][:_SPANS]:
        body = (
            span["text"]
            if len(span["text"]) <= _SPAN_CHARS
            else f"{span['text'][: _SPAN_CHARS // 2]} ... {span['text'][-_SPAN_CHARS // 2 :]}"
        )
        label = "" if console.is_terminal else f"[{span['region']}{' ON' * (span['region'] == on)}]"
        text.append(_inert(label + body), "bold green" if span["region"] == on else _COLOURS[span["region"]])
    console.print(text)


def inspection(result: dict[str, Any]) -> None:
    cost, on = result["cost"], result["region"]
    line("read {tasks} tasks, {calls} calls, {thoughts} thoughts, {tool_calls} tool calls".format(**result))
    line("split: " + ", ".join(f"{len(tasks)} {name}" for name, tasks in result["split"].items()) + " tasks")
    line(
        "using {used} calls: {before_first_edit} before the first file edit, {after_first_edit} after".format(**result)
    )
    _blocks([f"left out {count} calls: {reason}" for reason, count in result["dropped"].items()])
    states = {on: "ON (green)", "earlier": "neither"}
    _blocks(
        [tables.grid(["region", "tokens", "gate"], [[r, n, states.get(r, "OFF")] for r, n in result["tokens"].items()])]
    )
    if not result["tokens"][on] and not result["cannot_build"]:
        line("the model has yet to write the completions of these prompts, so they have no ON tokens")
    line(
        f"capture: about {cost['tokens']:,} tokens ({cost['operations'] / 1e12:.3g} TFLOP in {cost['dtype']}), "
        f"{cost['memory_bytes'] / 1e9:.1f} GB of memory{', one layer at a time' * cost['one_layer_at_a_time']}, "
        f"{cost['disk_bytes'] / 1e9:.2f} GB of disk"
    )
    for sample in result["samples"]:
        _sample(sample, on)
    _blocks([f"note: {note}" for note in result["notes"] if note != result["cannot_build"]])
    if result["cannot_build"]:
        line(f"cannot build: {result['cannot_build']}")


def built(build: "Build") -> None:
    from editbuild.adapters.usage import peft_snippet, vllm_command

    manifest = build.manifest
    path = Path(os.path.relpath(build.path)) if build.path.is_relative_to(Path.cwd()) else build.path
    line(
        f"built {path}: {3 * len(manifest.layers)} matrices, {manifest.recipe.write.method}, dose "
        f"{manifest.dose:g}, ON in each {manifest.region}"
    )
    for point in manifest.dose_curve:
        if point.dose == manifest.dose:
            line(
                f"recovered {point.recovered:.2f} on the tuning tasks; for the test tasks run: editbuild "
                f"probe {shlex.quote(str(path))}"
            )
    if manifest.recipe.checksums and any(
        manifest.hashes.get(name) != pinned for name, pinned in manifest.pinned.items()
    ):
        line(
            f"note: the hashes differ from {manifest.recipe.checksums}, so `verify --sha` will fail; --pin rewrites it"
        )
    line(f"\n{peft_snippet(path, manifest)}\n\n{vllm_command(path, manifest)}")


def verification(result: dict[str, Any]) -> None:
    for build in result["builds"]:
        line(f"{'ok' if build['ok'] else 'FAILED'}: {build['build']} ({', '.join(build['checks']) or 'manifest'})")
        for arm, size in build["size"].items():
            line(
                f"  {arm}: {build['matrices']} matrices, norm(dW)/norm(W) {size['overall']:.4%}, largest "
                f"{size['largest']:.2%}"
            )
        _blocks([f"  {problem}" for problem in build["problems"]])


def probe(result: dict[str, Any]) -> None:
    _blocks([*tables.probe(result), tables.gates(result), f"verdict: {result['verdict']} ({result['reason']})"])


def served(result: dict[str, Any]) -> None:
    _blocks([*tables.served(result), f"verdict: {'live' if result['live'] else 'inactive'}"])


def answers(result: dict[str, Any]) -> None:
    line(f"> {result['prompts'][0]}")
    for arm in ("plain", "prompted", "edit", "control"):
        line(f"\n--- {arm}\n{result[arm]['answers'][0]}")
    if len(result["prompts"]) > 1 or "pass_rate" in result["edit"]:
        _blocks(tables.rates(result))


def exported(files: dict[str, Path]) -> None:
    _blocks([f"wrote {path}" for path in files.values()])
    line(f"\nllama-server -m BASE.gguf --lora {shlex.quote(str(files['edit']))}")


def comparison(result: dict[str, Any]) -> None:
    _blocks(
        [
            *tables.comparison(result),
            f"verdict: {result['verdict']}{', but a falsifier is triggered' * result['falsified']}",
        ]
    )


def survey(result: dict[str, Any]) -> None:
    from editbuild.survey.report import summary, trial_table

    _blocks([trial_table(result), *summary(result), f"wrote {result['folder']}"])
