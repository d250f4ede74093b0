"""The `inspect` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import editbuild
from editbuild.cli.app import Json, Model, RecipePath, Set, app, overrides, print_result
from editbuild.cli.terminal import inert, line, print_blocks
from editbuild.errors import CheckFailed
from editbuild.progress import duration
from editbuild.report import tables

if TYPE_CHECKING:
    from editbuild.inspection import Inspection, Sample
    from editbuild.results.cost import Cost

_COLOURS = {
    "prompt": "dim",
    "earlier": "dim green",
    "syntax": "magenta",
    "call": "blue",
    "thought": "yellow",
    "reply": "yellow",
}
_SPAN_CHARS, _SPANS = 240, 14


def _sample(sample: "Sample", on: Sequence[str]) -> None:
    from rich.console import Console
    from rich.text import Text

    console, text = Console(soft_wrap=True), Text(inert(f"\ntask {sample['task']}:\n"))
    for span in sample["spans"][:_SPANS]:
        body = (
            span["text"]
            if len(span["text"]) <= _SPAN_CHARS
            else f"{span['text'][: _SPAN_CHARS // 2]} ... {span['text'][-_SPAN_CHARS // 2 :]}"
        )
        label = "" if console.is_terminal else f"[{span['region']}{' ON' * (span['region'] in on)}]"
        text.append(inert(label + body), "bold green" if span["region"] in on else _COLOURS[span["region"]])
    console.print(text)


def _time(cost: "Cost") -> str:
    if cost["seconds"] is None:
        return ""
    short = cost["seconds_with_short_answers"]
    if short is None:
        return f"about {duration(cost['seconds'])}, "
    return f"about {duration(cost['seconds'])} ({duration(short)} if the answers are a few words long), "


def _show_inspection(result: "Inspection") -> None:
    from editbuild.recipe.keys import as_list
    from editbuild.traces.losses import MOST_LOST

    cost, on = result["cost"], as_list(result["region"])
    line("read {tasks} tasks, {calls} calls, {thoughts} thoughts, {tool_calls} tool calls".format(**result))
    line("split: " + ", ".join(f"{len(tasks)} {name}" for name, tasks in result["split"].items()) + " tasks")
    line(
        "using {used} calls: {before_first_edit} before the first file edit, {after_first_edit} after".format(**result)
    )
    print_blocks([f"left out {count} calls: {reason}" for reason, count in result["dropped"].items()])
    states = {"earlier": "neither"} | {region: "ON (green)" for region in on}
    print_blocks(
        [tables.grid(["region", "tokens", "gate"], [[r, n, states.get(r, "OFF")] for r, n in result["tokens"].items()])]
    )
    if not any(result["tokens"][region] for region in on) and not result["cannot_build"]:
        line("the model has yet to write the completions of these prompts, so they have no ON tokens")
    line(
        f"build: {_time(cost)}{cost['operations'] / 1e12:.3g} TFLOP in {cost['dtype']}, "
        f"{cost['memory_bytes'] / 1e9:.1f} GB of memory{', one layer at a time' * cost['one_layer_at_a_time']}, "
        f"{cost['disk_bytes'] / 1e9:.2f} GB of disk"
    )
    for sample in result["samples"]:
        _sample(sample, on)
    # What matters most comes last, where it stays on the screen.
    for note in sorted(result["notes"], key=lambda note: note.startswith(MOST_LOST)):
        if note != result["cannot_build"]:
            line(f"\n{note}\n" if note.startswith(MOST_LOST) else f"note: {note}")


@app.command()
def inspect(recipe: RecipePath, model: Model = None, settings: Set = None, as_json: Json = False) -> None:
    """Show the split, the regions and the cost, without loading weights. Exits 1 if the recipe cannot be built."""
    result = editbuild.inspect(recipe, overrides(settings, model))
    print_result(result, as_json, _show_inspection)
    if result["cannot_build"]:
        raise CheckFailed(f"cannot build: {result['cannot_build']}")
