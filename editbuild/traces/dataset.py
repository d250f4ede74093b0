"""Split tasks three ways, and turn their chosen calls into labelled tokens."""

from collections import Counter
from typing import Any, get_args

from editbuild.errors import InputError
from editbuild.recipe.keys import Recipe, RegionName
from editbuild.storage.files import digest
from editbuild.storage.reading import read_text
from editbuild.traces import losses
from editbuild.traces.chat import Chat
from editbuild.traces.examples import Dataset, DatasetInfo, On, Region
from editbuild.traces.labelling import Writer, label_tasks
from editbuild.traces.selection import Candidate, Selector
from editbuild.traces.sources import excluded_ids
from editbuild.traces.split import most_tasks, split_tasks, tasks_wanted
from editbuild.traces.store import Traces

_EXCLUDED, _BEYOND_SPLIT = "its task is excluded", "beyond the split's size"


def _choose_tasks(
    selector: Selector, traces: Traces, excluded: set[str]
) -> tuple[dict[str, list[Candidate]], Counter[str]]:
    """The calls of as many usable tasks as the split wants, in seeded order, and the calls that were not looked at."""
    recipe, tasks = selector.recipe, traces.tasks
    wanted = tasks_wanted(recipe.split, most_tasks(recipe, traces))
    chosen: dict[str, list[Candidate]] = {}
    passed_over: Counter[str] = Counter()
    after_minus_before = 0
    for task in sorted(tasks, key=lambda task: (task in traces.written, digest(recipe.seed, task))):
        if task in excluded or len(chosen) >= wanted:
            passed_over[_EXCLUDED if task in excluded else _BEYOND_SPLIT] += tasks.calls(task)
        elif calls := selector.choose(task, tasks.episodes(task), tasks.calls(task), after_minus_before < 0):
            chosen[task] = calls
            after_minus_before += sum(1 if call.after_edit else -1 for call in calls)
    return chosen, passed_over


def chat_for(recipe: Recipe, tokenizer: Any, thinking: bool) -> Chat:
    """With the recipe's template and markers."""
    template = read_text(recipe.template_path) if recipe.template_path else None
    return Chat(tokenizer, template, recipe.markers, thinking)


def prepare(recipe: Recipe, traces: Traces, tokenizer: Any, context: int, writer: Writer | None = None) -> Dataset:
    """Tokenize and split. Without a `writer`, prompts get empty completions."""
    found = traces.found
    region = recipe.gate.region or ("thought" if found["thoughts"] else "reply")
    on = On.named(region)
    thinking = bool(found["reasoning"]) or (Region.THOUGHT in on and not found["completions"])
    chat = chat_for(recipe, tokenizer, thinking)
    notes = losses.template_notes(chat, traces, on)
    selector = Selector(recipe, chat, on, min(context, recipe.capture.max_tokens))

    excluded = set(excluded_ids(recipe))
    chosen, passed_over = _choose_tasks(selector, traces, excluded)
    if most_lost := losses.loss_note(selector, traces, sum(map(len, chosen.values())), context):
        notes.insert(0, most_lost)
    split = split_tasks(list(chosen), recipe.split, most_tasks(recipe, traces), traces.written)
    used = {task: chosen.pop(task) for task in split.fit + split.tune + split.test}
    passed_over[_BEYOND_SPLIT] += sum(map(len, chosen.values()))

    if hidden_call := losses.hidden_call_note(selector, used.items()):
        notes.append(hidden_call)
    if unmatched := sum(task not in traces.tasks for task in excluded):
        notes.append(f"{unmatched} of {len(excluded)} excluded ids match no task in the traces")
    phases: Counter[bool] = Counter()
    for calls in used.values():
        phases.update(call.after_edit for call in calls)
    counts = {"used": phases.total(), "before_first_edit": phases[False], "after_first_edit": phases[True]}
    info = DatasetInfo(
        split=split,
        region=region,
        thinking=thinking,
        markers=chat.markers,
        template=chat.template,
        counts=traces.counts() | counts,
        dropped=dict(selector.dropped + passed_over),
        notes=notes + traces.notes,
        written_prompts=list(traces.written.values()),
    )
    return Dataset(info, *label_tasks(selector, used, split, writer))


def obstacle(dataset: Dataset, recipe: Recipe) -> str | None:
    """Why this dataset cannot be built from, if it cannot."""
    info, sizes = dataset.info, recipe.split
    details = [f"{count} calls left out: {reason}" for reason, count in info.dropped.items()]
    for note in info.notes:
        if note.startswith((losses.NO_ON_TOKENS, losses.CALL_IN_ON_TEXT)):
            return note
        if note.startswith(losses.MOST_LOST):
            details.append(note[note.index("What would help") :])
    left_out = f" ({'; '.join(details)})" if details else ""
    if not dataset.examples:
        return f"no ON tokens: no usable call has a {info.on}{left_out}"
    for name, least in (
        ("fit", sizes.fit or 2),
        ("tune", sizes.tune or int(recipe.write.needs_tuning_tasks)),
        ("test", sizes.test or 0),
    ):
        if (found := len(getattr(info.split, name))) < least:
            read = info.counts["tasks"]
            return f"too few tasks: split.{name} needs {least} and gets {found} of the {read} read{left_out}"
    return None


def require_on_tokens(dataset: Dataset) -> None:
    """Raise InputError unless at least two fit tasks have ON tokens."""
    fit = dataset.part("fit")

    def is_found(on: On) -> bool:
        return len({example.task for example in fit if on.covers(example.regions).any()}) >= 2

    if is_found(dataset.info.on):
        return
    advice = "check gate.region, chat_template and [markers] with `editbuild inspect`"
    for name in get_args(RegionName):
        if is_found(On.named(name)):
            advice = (
                f'gate.region = "{name}" would reach what they do hold; otherwise check chat_template and [markers]'
            )
    raise InputError(f"no ON tokens: the rendered completions of the fit tasks hold no {dataset.info.on}; {advice}")
