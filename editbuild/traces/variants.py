"""A call again, in other surroundings, so that the edit holds beyond inputs like those that it was given.

A variant keeps the teacher's tokens of the call as given. The surroundings ask for nothing, so the right answer is
the same, and the teacher never has to read them.
"""

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

from editbuild.traces.chat import Chat, TemplateRefused
from editbuild.traces.examples import Example, Region, Setting
from editbuild.traces.messages import JsonObject, Message
from editbuild.traces.regions import RenderedCall, label_call
from editbuild.traces.selection import Selector

SURROUNDINGS = (Setting.LONG_TEXT, Setting.LATER_TURN, Setting.OTHER_SYSTEM)
EVERY = 3  # of the fit tasks, one in so many moves to other surroundings
TEST_TASKS = 16
SHORT_TOKENS = 1024  # a longer prompt brings surroundings of its own
LENGTHS = (1.0, 0.25, 1.0, 0.5)  # in turn, the share of the long text's paragraphs
CONTRAST_TASKS, CONTRAST_CHARS = 24, 400


@cache
def _texts(part: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("surroundings.toml").read_text("utf-8"))[part]


def _surrounded(history: list[Message], setting: Setting, part: str, number: int) -> list[Message] | None:
    """The `number`th variant of its kind, or None if the history leaves no room for it."""
    texts = _texts(part)
    *system, asked = history
    if setting == Setting.LONG_TEXT:
        *paragraphs, closing = texts["paragraphs"]
        share = LENGTHS[number % len(LENGTHS)] if part == "fit" else 1
        text = "\n\n".join([*paragraphs[: round(share * len(paragraphs))], closing, asked.content])
        return [*system, replace(asked, content=text)]
    if setting == Setting.LATER_TURN:
        turns = texts["conversations"][number % len(texts["conversations"])]
        return [*system, *map(Message, cycle(["user", "assistant"]), turns), asked]
    return None if system else [Message("system", texts["systems"][number % len(texts["systems"])]), asked]


class Variants:
    """Is shown the calls of each task of one part of the split, and gives the variants of those that get any."""

    def __init__(self, selector: Selector, part: str) -> None:
        self._selector, self._part = selector, part
        self._opening_calls = self._contrasts = 0

    def of(self, task: str, calls: list[RenderedCall], tools: list[JsonObject]) -> list[Example]:
        """`calls` are all that the task has."""
        chat, examples = self._selector.chat, []
        with suppress(TemplateRefused):  # such as one that takes no system message
            for setting, call in self._calls(chat, calls, tools):
                example = label_call(chat, task, call, self._selector.on)
                if len(example.plain) <= self._selector.limit:
                    examples.append(replace(example, setting=setting))
        return examples

    def _calls(
        self, chat: Chat, calls: list[RenderedCall], tools: list[JsonObject]
    ) -> Iterator[tuple[Setting, RenderedCall]]:
        call = calls[0]
        if self._lacks_contrast(call):
            yield Setting.THOUGHT_AS_REPLY, self._contrast(chat, call)
        roles = [message.role for message in call.history]
        if len(calls) == 1 and roles in (["user"], ["system", "user"]) and len(chat.ids(call.prompt)) <= SHORT_TOKENS:
            for setting, number in self._next_settings():
                if history := _surrounded(call.history, setting, self._part, number):
                    yield setting, replace(call, history=history, prompt=chat.render(history, tools))

    def _next_settings(self) -> list[tuple[Setting, int]]:
        seen, self._opening_calls = self._opening_calls, self._opening_calls + 1
        if self._part == "test":
            return [(setting, seen) for setting in SURROUNDINGS if seen < TEST_TASKS]
        moved, is_between = divmod(seen, EVERY)
        number, kind = divmod(moved, len(SURROUNDINGS))
        return [] if is_between else [(SURROUNDINGS[kind], number)]

    def _lacks_contrast(self, call: RenderedCall) -> bool:
        is_wanted = self._part == "fit" and Region.REPLY not in self._selector.on and self._contrasts < CONTRAST_TASKS
        return is_wanted and bool(call.message.reasoning.strip()) and not call.message.thinks_aloud

    def _contrast(self, chat: Chat, call: RenderedCall) -> RenderedCall:
        """The words of a thought as a reply, which a gate can tell from the thought only by where they stand."""
        self._contrasts += 1
        thought = call.message.reasoning
        message = Message("assistant", thought.strip()[:CONTRAST_CHARS], thought if self._contrasts % 4 else "")
        return replace(call, message=message, completion=chat.completion(call.prompt, message))
