"""Which calls of a task to use. Every other call is counted, with its reason."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest
from typing import NamedTuple

from editbuild.recipe.keys import Recipe
from editbuild.storage.files import digest
from editbuild.traces.call_styles import ends_in_call
from editbuild.traces.chat import Chat, TemplateRefused, with_instruction
from editbuild.traces.examples import On, Region
from editbuild.traces.messages import Episode, Message
from editbuild.traces.regions import RenderedCall

BEYOND_CALLS_PER_TASK, DUPLICATE = "beyond split.calls_per_task", "a duplicate of another call"
EPISODES_PER_CALL = 32
"""A task's calls are chosen from at most so many of its episodes for each call that is wanted."""
_LOW_CHARS_PER_TOKEN = 3
_ACTION_OPENER = re.compile(r"^(```\w*\s*|<function=|<mswea_bash_command>\s*|<)")
_SHORT_PARAMETER = re.compile(r"<parameter=(\w+)>\s*(\w{1,40})\s*</parameter>")


def edits_a_file(message: Message, pattern: str) -> bool:
    """Whether one of the message's calls matches `split.edit_pattern`."""
    calls = [f"{call.name} {json.dumps(call.arguments)}" for call in message.tool_calls]
    if message.action:  # made to look like the others: the name first, and short arguments as JSON
        unwrapped = _ACTION_OPENER.sub("", message.action)
        calls.append(_SHORT_PARAMETER.sub(r'"\1": "\2"', unwrapped))
    return any(re.search(pattern, text) for text in calls)


def _texts(message: Message) -> list[str]:
    """What every template shows of a message. Reasoning is not among it, since many drop that from the history."""
    return [message.content, *(json.dumps(call.arguments, ensure_ascii=False) for call in message.tool_calls)]


@dataclass(frozen=True)
class Candidate:
    """A call that could be used."""

    episode: Episode
    index: int  # of the completion; past the end for a prompt
    after_edit: bool
    teacher_pieces: tuple[str, ...] = ()
    """Its prompt with the instruction, if that has been rendered. The calls of an episode share most pieces."""
    completion: str | None = None

    @property
    def history(self) -> list[Message]:
        """What the model was shown."""
        return self.episode.messages[: self.index]

    @property
    def message(self) -> Message | None:
        """What it wrote. None for a prompt."""
        return self.episode.messages[self.index] if self.index < len(self.episode.messages) else None


class Oversized(NamedTuple):
    """A call that was too long, and where to find it again."""

    characters: int
    task: str
    episode: int
    message: int


@dataclass
class Selector:
    """Chooses calls of at most `limit` tokens, and keeps the account of the rest."""

    recipe: Recipe
    chat: Chat
    on: On
    limit: int
    dropped: Counter[str] = field(default_factory=Counter)
    oversized: list[Oversized] = field(default_factory=list)
    _rendered_episode: Episode | None = None
    _changed_piece: tuple[str, str] = ("", "")
    """With the instruction and without."""

    @property
    def too_long(self) -> str:
        """The reason under which calls that do not fit are counted."""
        return f"longer than {self.limit} tokens"

    def _prompt(self, history: list[Message], episode: Episode, taught: bool) -> str:
        shown = with_instruction(history, self.recipe.instruction, self.recipe.placement) if taught else history
        return self.chat.render(shown, episode.tools)

    def _plain_prompt(self, candidate: Candidate) -> str:
        """The instruction changes one piece of a prompt. Once that piece is known, an episode needs no more renders."""
        taught, (known, plain_piece) = candidate.teacher_pieces, self._changed_piece
        if (
            candidate.episode is self._rendered_episode
            and self.recipe.placement != "last-user"
            and taught.count(known) == 1
        ):
            return "".join(plain_piece if piece == known else piece for piece in taught)
        prompt = self._prompt(candidate.history, candidate.episode, taught=False)
        plain = self.chat.pieces(prompt)
        changed = [pair for pair in zip(taught, plain) if pair[0] != pair[1]]
        if len(changed) == 1 and len(plain) == len(taught):
            self._rendered_episode, self._changed_piece = candidate.episode, changed[0]
        return prompt

    def render(self, candidate: Candidate) -> RenderedCall:
        """The call's text, without and with the instruction."""
        history, message = candidate.history, candidate.message
        prompt = self._plain_prompt(candidate)
        completion = candidate.completion
        if completion is None:
            completion = self.chat.completion(prompt, message) if message else ""
        teacher_prompt = "".join(candidate.teacher_pieces) or self._prompt(history, candidate.episode, taught=True)
        return RenderedCall(history, prompt, teacher_prompt, completion, message or Message("assistant"))

    def _fitted(self, candidate: Candidate) -> tuple[bool, Candidate | None]:
        """Whether the prompt fits and, if it does with its completion too, the candidate with its text."""
        prompt, message = self._prompt(candidate.history, candidate.episode, taught=True), candidate.message
        room = self.limit - self.chat.count(prompt, self.limit)
        if room < 0:
            return False, None
        if message is None:
            completion, fits = "", room >= self.recipe.capture.completion_tokens
        elif self.chat.overflows(message.reasoning, self.limit) and self.chat.renders("reasoning"):
            return True, None
        else:
            completion = self.chat.completion(prompt, message)
            surely_fits = 2 * len(completion.encode()) <= room  # at most a token a byte, and a space before it
            fits = surely_fits or self.chat.count(completion, room) <= room
        pieces = tuple(map(sys.intern, self.chat.pieces(prompt)))
        return True, replace(candidate, teacher_pieces=pieces, completion=completion) if fits else None

    def _could_shrink(self, candidate: Candidate) -> bool:
        """Whether a prompt that is too long would fit if the template dropped its thoughts, as some do later on."""
        if not any(message.reasoning for message in candidate.history):
            return False
        bare = [replace(message, reasoning="") for message in candidate.history]
        return self.chat.count(self._prompt(bare, candidate.episode, taught=True), self.limit) <= self.limit

    def _tokenize_ahead(self, episode: Episode) -> None:
        """Tokenize in one batch the messages that are likely to fit, which would otherwise come two at a time."""
        characters, count = 0, 0
        for message in episode.messages:
            characters += len(message.reasoning) + sum(map(len, _texts(message)))
            if characters > _LOW_CHARS_PER_TOKEN * self.limit:
                break
            count += 1
        if count > 4 and not episode.history:
            with suppress(TemplateRefused):
                text = self._prompt(episode.messages[:count], episode, taught=True)
                self.chat.ids(text[: 2 * _LOW_CHARS_PER_TOKEN * self.limit])

    def _is_looked_at(self, number: int) -> bool:
        """Rendering every call of an episode is quadratic, so far into a long one only every few calls are."""
        return number % (number // (4 * max(self.recipe.split.calls_per_task, 16)) or 1) == 0

    def _verdicts(self, episode: Episode) -> Iterator[tuple[Candidate, str, int]]:
        """Each call, why it cannot be used (or ""), and its characters. What cannot fit is not rendered."""
        calls = {index: number for number, index in enumerate(episode.calls or [len(episode.messages)])}
        defect, edited, too_long, for_good, characters = "", False, False, False, 0
        for index, message in enumerate([*episode.messages, Message("assistant")]):
            defect = defect or message.defect
            for text in _texts(message):
                characters += len(text)
                for_good = for_good or self.chat.overflows(text, self.limit)
            # Only a user message can make a template shorten the history.
            too_long = for_good or (too_long and message.role != "user")
            characters += len(message.reasoning)
            if index in calls:
                candidate = Candidate(episode, index, edited)
                reason = defect or (self.too_long if too_long else "")
                if not reason and ends_in_call(message.reasoning):
                    reason = "its thought holds a tool call"
                elif not reason and not self._is_looked_at(calls[index]):
                    reason = BEYOND_CALLS_PER_TASK
                elif not reason:
                    try:
                        prompt_fits, fitted = self._fitted(candidate)
                        too_long = not prompt_fits
                        candidate, reason = (fitted, "") if fitted else (candidate, self.too_long)
                        for_good = too_long and not self._could_shrink(candidate)
                    except TemplateRefused as error:
                        reason = str(error)
                yield candidate, reason, characters
            if not (edited or for_good or defect):
                edited = edits_a_file(message, self.recipe.split.edit_pattern)

    def _usable(self, task: str, number: int, episode: Episode) -> list[Candidate]:
        """The calls that can be rendered within the budget. The others are counted."""
        if not episode.calls and not episode.is_prompt:
            self.dropped["the request has no response"] += 1
            return []
        self._tokenize_ahead(episode)
        fitting = []
        for candidate, reason, characters in self._verdicts(episode):
            if reason == self.too_long:
                self.oversized.append(Oversized(characters, task, number, candidate.index))
            if reason:
                self.dropped[reason] += 1
            else:
                fitting.append(candidate)
        # Messages after the last usable call are let go, for they can be huge.
        kept = replace(episode, messages=episode.messages[: fitting[-1].index + 1] if fitting else [])
        return [replace(candidate, episode=kept) for candidate in fitting]

    def has_target(self, candidate: Candidate) -> bool:
        """Whether the call has text in the ON region."""
        message = candidate.message
        if message is None:
            return True
        texts = {
            Region.THOUGHT: message.thoughts,
            Region.REPLY: message.reply,
            Region.CALL: message.tool_calls or message.action,
        }
        return any(texts[region] for region in self.on.regions)

    def _distinct(self, task: str, episodes: Iterable[Episode]) -> dict[str, Candidate]:
        """A task's usable calls, each once, by a seeded hash of all its messages."""
        unique: dict[str, Candidate] = {}
        for number, episode in enumerate(episodes):
            candidates = self._usable(task, number, episode)
            keys = [digest(self.recipe.seed, task)]
            for message in [*candidates[0].episode.messages, None] if candidates else []:
                keys.append(digest(keys[-1], repr(message)))
            for candidate in candidates:
                if unique.setdefault(keys[candidate.index + 1], candidate) is not candidate:
                    self.dropped[DUPLICATE] += 1
        return unique

    def choose(self, task: str, episodes: Iterable[Episode], calls: int, after_first: bool) -> list[Candidate]:
        """Calls with target text, alternately from before and after the first file edit; then the others.

        `calls` is how many the task has in all.
        """
        most, accounted = self.recipe.split.calls_per_task, self.dropped.total()
        unique = self._distinct(task, islice(episodes, EPISODES_PER_CALL * max(most, 16)))
        self.dropped[BEYOND_CALLS_PER_TASK] += calls - len(unique) - (self.dropped.total() - accounted)
        phases: dict[bool, list[str]] = {after_first: [], not after_first: []}
        others: list[str] = []
        for key in sorted(unique):
            (phases[unique[key].after_edit] if self.has_target(unique[key]) else others).append(key)
        if len(others) == len(unique):
            self.dropped[f"its task has no {self.on}"] += len(unique)
            return []
        order: list[str] = []
        for pair in zip_longest(*phases.values()):
            order += filter(None, pair)
        chosen = set((order + others)[:most])
        self.dropped[BEYOND_CALLS_PER_TASK] += len(unique) - len(chosen)
        return [candidate for key, candidate in unique.items() if key in chosen]
