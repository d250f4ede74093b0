"""Chosen calls to labelled examples. The model writes the completions that prompts lack, and retells some others."""

from collections.abc import Callable
from dataclasses import replace

from editbuild.traces.chat import Chat
from editbuild.traces.examples import Example, TaskSplit
from editbuild.traces.regions import RenderedCall, label_call, parse_generated
from editbuild.traces.retelling import Retelling, retellings
from editbuild.traces.selection import Candidate, Selector
from editbuild.traces.variants import Variants

Writer = Callable[[Chat, list[str]], list[str]]
"""Completes rendered prompts."""


def label_tasks(
    selector: Selector, chosen: dict[str, list[Candidate]], split: TaskSplit, writer: Writer | None
) -> tuple[list[Example], list[Example]]:
    """The examples of each task in turn, and their variants. Without a `writer`, bare prompts get empty completions."""
    to_retell: dict[str, list[Retelling]] = {}
    if writer and selector.recipe.write.entry.learns_from_teacher_text:
        to_retell = {task: retellings(selector, chosen[task], turn) for turn, task in enumerate(chosen)}
    prompts = []
    for task, candidates in chosen.items():
        prompts += [retelling.request for retelling in to_retell.get(task, [])]
        for candidate in candidates:
            if candidate.message is None:
                prompts += _to_complete(selector, selector.render(candidate))
    written = dict(zip(prompts, writer(selector.chat, prompts))) if writer and prompts else {}

    examples: list[Example] = []
    varied: list[Example] = []
    variants = _variants_by_task(selector, split)
    for task, candidates in chosen.items():
        own: list[Example] = []
        calls: list[RenderedCall] = []
        for candidate in candidates:
            calls += _completed(selector, candidate, written)
        for call in calls:
            _add_or_extend(own, label_call(selector.chat, task, call, selector.on))
        for retelling in to_retell.get(task, []):
            call = retelling.told(selector.chat, written[retelling.request])
            example = label_call(selector.chat, task, call, selector.on)
            if call.completion != retelling.logged.completion and len(example.predicting(selector.on)):
                own.append(example)
                calls = [call] if len(calls) == 1 else calls  # its variants follow the teacher's text too
        examples += own
        if task in variants:
            varied += variants[task].of(task, calls, candidates[0].episode.tools)
    return examples, varied


def _variants_by_task(selector: Selector, split: TaskSplit) -> dict[str, Variants]:
    if not (selector.recipe.write.entry.learns_from_teacher_text and selector.recipe.split.vary):
        return {}
    return dict.fromkeys(split.fit, Variants(selector, "fit")) | dict.fromkeys(split.test, Variants(selector, "test"))


def _to_complete(selector: Selector, call: RenderedCall) -> list[str]:
    """A method that carries only part of the instruction drifts towards the plain model's text, so it needs both."""
    if selector.recipe.write.entry.learns_from_teacher_text:
        return [call.teacher_prompt]
    return [call.prompt, call.teacher_prompt]


def _completed(selector: Selector, candidate: Candidate, written: dict[str, str]) -> list[RenderedCall]:
    call = selector.render(candidate)
    if candidate.message is not None:
        return [call]
    calls = []
    for text in dict.fromkeys(written.get(prompt, "") for prompt in _to_complete(selector, call)):
        calls.append(replace(call, completion=text, message=parse_generated(selector.chat, call.prompt, text)))
    return calls


def _add_or_extend(examples: list[Example], new: Example) -> None:
    for earlier in reversed(range(len(examples))):
        if merged := examples[earlier].extended_by(new):
            examples[earlier] = merged
            return
    examples.append(new)
