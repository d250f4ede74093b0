"""Notes on what a template does not show, on calls that are lost, and on calls that would be trained as ON text."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from editbuild.traces.chat import Chat, TemplateRefused
from editbuild.traces.examples import On, Region
from editbuild.traces.selection import BEYOND_CALLS_PER_TASK, DUPLICATE, Candidate, Selector
from editbuild.traces.store import Traces
from editbuild.traces.text_calls import unrecognised_call

NO_ON_TOKENS, CALL_IN_ON_TEXT, MOST_LOST = "no ON tokens", "ON text looks like a tool call", "MOST OF THE DATA IS LOST"
"""How the notes that matter most begin. The first two stop a build."""

_SHARE_TO_KEEP = 0.9
_MOST_CHARS_MEASURED, _USUAL_CHARS_PER_TOKEN = 2**20, 3
_REMEDIES = {
    "holds or follows content": "logs without images and other media would keep them",
    "holds or follows tool arguments": "mending those arguments in the logs would keep them",
    "the request has no response": "add the files that hold the responses",
    "its task has no thought": 'gate.region = "reply" would keep them',
    "its task has no reply": 'gate.region = "thought" would keep those that have one',
    "its task has no call": "logs in which the model calls tools would keep them",
    "its thought holds a tool call": "moving the call out of the reasoning in the logs would keep them",
    "no user message": 'placement = "system" would keep them',
    "": "a chat_template that renders these messages would keep them",
}


def template_notes(chat: Chat, traces: Traces, on: On) -> list[str]:
    """What the traces hold and the template leaves out."""
    notes, found = [], traces.found
    remedy = 'name a chat_template that renders them (for SmolLM2, "builtin:chatml")'
    if found["reasoning"] and not chat.renders("reasoning"):
        note = f"the chat template drops the reasoning, so thoughts have no tokens: {remedy}"
        notes.append(f'{NO_ON_TOKENS}: {note}, or set gate.region = "reply"' if Region.THOUGHT in on else note)
    for part, name, count in (
        ("tool_calls", "tool calls", found["native_calls"]),
        ("results", "tool results", found["native_calls"]),
        ("content_with_calls", "text beside a tool call", found["text_with_calls"]),
        ("schemas", "tool schemas", found["schemas"]),
        ("system", "system messages", found["system"]),
    ):
        if count and not chat.renders(part):
            notes.append(f"the chat template drops {name}: {remedy}")
    return notes


def _tokens_needed(selector: Selector, traces: Traces) -> int:
    """The length of the call that is longer than nine in ten of those that were too long."""
    call = sorted(selector.oversized)[int(_SHARE_TO_KEEP * len(selector.oversized))]
    if call.characters <= _MOST_CHARS_MEASURED:
        episode = next(islice(traces.tasks.episodes(call.task), call.episode, None))
        with suppress(TemplateRefused):
            rendered = selector.render(Candidate(episode, call.message, after_edit=False))
            written = 0 if rendered.completion else selector.recipe.capture.completion_tokens
            return selector.chat.estimate(rendered.teacher_prompt + rendered.completion) + written
    return call.characters // _USUAL_CHARS_PER_TOKEN


def _length_remedy(selector: Selector, traces: Traces, context: int) -> str:
    needed = (max(_tokens_needed(selector, traces), selector.limit) // 1024 + 1) * 1024
    ways = []
    if needed > context:
        ways.append(f"a model with a context of {needed} tokens (this one has {context})")
    if needed > selector.recipe.capture.max_tokens:
        ways.append(f"capture.max_tokens = {needed}")
    return f"{' and '.join(ways)} would keep about {_SHARE_TO_KEEP:.0%} of them; so might shorter tool results"


def loss_note(selector: Selector, traces: Traces, kept: int, context: int) -> str | None:
    """A warning if over half of the calls that were looked at cannot be used. `kept` of them were chosen."""
    lost = selector.dropped.copy()
    usable = kept + lost.pop(BEYOND_CALLS_PER_TASK, 0)
    lost.pop(DUPLICATE, 0)
    if lost.total() <= usable:
        return None
    [(reason, count)] = lost.most_common(1)
    if reason == selector.too_long:
        remedy = _length_remedy(selector, traces, context)
    else:
        remedy = next(remedy for start, remedy in _REMEDIES.items() if reason.startswith(start))
    examined = lost.total() + usable
    return (
        f"{MOST_LOST}: {lost.total() / examined:.0%} of the {examined} calls examined cannot be used. "
        f"The main reason, for {count}: {reason}. What would help: {remedy}"
    )


def hidden_call_note(selector: Selector, chosen: Iterable[tuple[str, list[Candidate]]]) -> str | None:
    """An error if the edit would be trained to fire on a call. A recipe that names its opener has settled that."""
    if selector.recipe.markers.call_open or Region.CALL in selector.on:
        return None
    for task, candidates in chosen:
        for candidate in candidates:
            message = candidate.message
            if message is None or (Region.THOUGHT if message.thinks_aloud else Region.REPLY) not in selector.on:
                continue
            if start := unrecognised_call(message):
                return (
                    f"{CALL_IN_ON_TEXT}, in task {task}: {start!r}. Set markers.call_open to the text that opens "
                    f"a call, as in markers.call_open = {json.dumps(start)}; if it is no call, "
                    "set that key to the model's own opener, or put the task in split.exclude"
                )
    return None
