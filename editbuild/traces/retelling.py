"""The teacher writes some logged calls again.

A log shows where the instruction would have changed a word, but not how the text would have gone on from there. An
edit that is fitted on logs alone starts right and then drifts, and a probe that reads only logs cannot see it.
"""

from dataclasses import dataclass, replace

from editbuild.traces.chat import Chat
from editbuild.traces.examples import Region
from editbuild.traces.regions import RenderedCall, completion_spans, parse_generated
from editbuild.traces.selection import Candidate, Selector


@dataclass(frozen=True)
class Retelling:
    """A logged call, of which the teacher is shown the `opening`: all that comes before its first ON text."""

    logged: RenderedCall
    opening: str

    @property
    def request(self) -> str:
        """What the teacher goes on from."""
        return self.logged.teacher_prompt + self.opening

    def told(self, chat: Chat, text: str) -> RenderedCall:
        """The call with the teacher's text."""
        completion = self.opening + text
        message = parse_generated(chat, self.logged.prompt, completion)
        message = replace(message, thinks_aloud=self.logged.message.thinks_aloud)
        return replace(self.logged, completion=completion, message=message)


def retellings(selector: Selector, candidates: list[Candidate], turn: int) -> list[Retelling]:
    """Of one task's logged calls: the earliest, which is cheap, and one that moves on with `turn`."""
    logged = sorted((candidate for candidate in candidates if candidate.message), key=lambda own: own.index)
    chat, room, found = selector.chat, selector.limit - selector.recipe.capture.completion_tokens, []
    for number in sorted({0, turn % len(logged)}) if logged else ():
        call = selector.render(logged[number])
        opening = _opening(selector, call)
        if opening is not None and chat.count(call.teacher_prompt + opening, room) <= room:
            found.append(Retelling(call, opening))
    return found


def _opening(selector: Selector, call: RenderedCall) -> str | None:
    spans = [(span[0], region) for region, span in completion_spans(selector.chat, call) if region in selector.on]
    if not spans:
        return None
    start, region = min(spans)
    opening, opener = call.completion[: max(start - len(call.prompt), 0)], selector.chat.markers.call_open
    if region == Region.CALL and opener and call.completion.startswith(opener, len(opening)):
        opening += opener
    return opening.rstrip(" ")  # a space belongs to the next token
