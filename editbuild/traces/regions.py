"""Label each position of a call. Regions are found from the messages' own text, so quoted markers change nothing."""

import re
from dataclasses import dataclass

import numpy as np

from editbuild.traces.call_styles import written_call
from editbuild.traces.chat import Chat
from editbuild.traces.examples import PROTOCOL, Example, On, Region, Start
from editbuild.traces.messages import Message, lift_inline_thought

Span = tuple[int, int]
_NAME_WITHIN = 80  # characters of a call's opener


@dataclass(frozen=True)
class RenderedCall:
    """A call as text, beside the messages that it was rendered from."""

    history: list[Message]
    prompt: str
    teacher_prompt: str
    completion: str
    message: Message


def parse_generated(chat: Chat, prompt: str, completion: str) -> Message:
    """The thought and reply inside text that the model wrote."""
    markers = chat.markers
    text = (markers.thought_open or "") + completion if chat.opens_thought(prompt) else completion
    message = lift_inline_thought(Message("assistant", text.removesuffix(markers.end_turn or "")), [markers])
    reply = message.content.partition(markers.call_open)[0] if markers.call_open else message.content
    return Message("assistant", reply, message.reasoning, action=written_call(reply))


def _thought_span(chat: Chat, text: str, body: str, start: int) -> Span | None:
    """From the opener's end to the closer's start, where `body` follows an opener."""
    opener, closer = chat.markers.thought_open, chat.markers.thought_close
    at = start - 1
    while (at := text.find(body, at + 1)) >= 0:
        before, end = text[max(0, at - 256) : at], at + len(body)
        if opener and not before.rstrip().endswith(opener.rstrip()):
            continue
        after = text[end : end + 256]
        if closer and after.lstrip().startswith(closer.lstrip()):
            end += len(after) - len(after.lstrip())
        padding = len(before) - len(before.rstrip()) - (len(opener) - len(opener.rstrip())) if opener else 0
        return at - max(padding, 0), end
    return None


def completion_spans(chat: Chat, call: RenderedCall) -> list[tuple[Region, Span]]:
    """Its thought, reply and tool calls, as characters of the prompt and the completion together."""
    text, message, markers = call.prompt + call.completion, call.message, chat.markers
    spans, cursor = [], len(call.prompt)
    if message.reasoning.strip() and (thought := _thought_span(chat, text, message.reasoning.strip(), cursor)):
        spans.append((Region.THOUGHT, thought))
        cursor = thought[1]
    closer = text.find(markers.thought_close, cursor) if markers.thought_close else -1
    if closer >= 0 and text[cursor:closer].strip() in ("", (markers.thought_open or "").strip()):
        cursor = closer + len(markers.thought_close or "")
    end = len(text.removesuffix(markers.end_turn or ""))
    calls_first = bool(
        message.tool_calls and markers.call_open and text[cursor:].lstrip().startswith(markers.call_open)
    )
    said = message.content.strip()
    at = (text.rfind if calls_first else text.find)(said, cursor, end) if said else -1
    outside = (cursor, end) if at < 0 else (cursor, at) if calls_first else (at + len(said), end)
    if message.tool_calls or (markers.call_open and markers.call_open in text[slice(*outside)]):
        first = text.find(markers.call_open, *outside) if markers.call_open else -1
        last = text.rfind(markers.call_close, *outside) if markers.call_close else -1
        spans.append(
            (Region.CALL, (max(first, outside[0]), outside[1] if last < 0 else last + len(markers.call_close or "")))
        )
    if at >= 0 and message.action:
        spans.append((Region.CALL, (at + len(message.prose), at + len(said))))
    if at >= 0 and message.prose:
        spans.append((Region.THOUGHT if message.thinks_aloud else Region.REPLY, (at, at + len(message.prose))))
    return spans


def _earlier_call_spans(chat: Chat, text: str, message: Message, start: int) -> list[Span]:
    """A message's tool calls. Each is found by its name, since a system prompt may show the bare markers."""
    opener, spans = chat.markers.call_open, []
    for call in message.tool_calls:
        named = re.compile(
            f"{re.escape(opener or '')}.{{0,{_NAME_WITHIN if opener else 0}}}?{re.escape(call.name)}", re.S
        )
        if found := named.search(text, start):
            closer = chat.markers.call_close or chat.markers.end_turn or "\n"
            start = end + len(closer) if (end := text.find(closer, found.end())) >= 0 else found.end()
            spans.append((found.start(), start))
    if message.action and (at := text.find(message.action, start)) >= 0:
        spans.append((at, at + len(message.action)))
    return spans


def _earlier_spans(chat: Chat, call: RenderedCall) -> list[tuple[Region, Span]]:
    """What the model wrote in earlier steps. The cursor steps over other messages, which may quote it."""
    spans, cursor, last_call, text = [], 0, 0, call.prompt
    for message in call.history:
        start = cursor
        if (body := message.reasoning.strip()) and (thought := _thought_span(chat, text, body, cursor)):
            spans.append((Region.THOUGHT, thought))
            start = cursor = thought[1]
        for span in _earlier_call_spans(chat, text, message, max(start, last_call)):
            spans.append((Region.CALL, span))
            last_call = span[1]
        if (said := message.content.strip()) and (at := text.find(said, start)) >= 0:
            if message.role == "assistant" and message.prose:
                spans.append((Region.THOUGHT if message.thinks_aloud else Region.REPLY, (at, at + len(message.prose))))
            if not message.tool_calls and len(said) > 32:  # short text can match too early or too late
                cursor = at + len(said)
    return spans


def _encode_call(chat: Chat, call: RenderedCall) -> tuple[np.ndarray, np.ndarray, int]:
    """Ids, character spans and the prompt's length. The prompt keeps the tokens that it had on its own."""
    prompt = chat.ids(call.prompt)
    ids, spans = chat.encode(call.prompt + call.completion)
    if not np.array_equal(ids[: len(prompt)], prompt):
        prompt_spans = chat.encode(call.prompt)[1]
        rest, rest_spans = chat.encode(call.completion)
        ids, spans = np.concatenate([prompt, rest]), np.concatenate([prompt_spans, rest_spans + len(call.prompt)])
    return ids, spans, len(prompt)


def _lead(region: Region, on: On) -> int:
    """A position acts on the token that it predicts, so ON text starts one token early.

    A call does not: before its opener, nothing tells a gate that one will follow.
    """
    return int(region in on and region != Region.CALL)


def label_call(chat: Chat, task: str, call: RenderedCall, on: On) -> Example:
    """The call's tokens, without and with the instruction, and the region of each."""
    ids, offsets, prompt_size = _encode_call(chat, call)
    begins, ends = offsets.T.copy()

    def tokens(span: Span, lead: int = 0) -> slice:
        first = int(ends.searchsorted(np.int32(span[0]), "right"))
        return slice(max(first - lead, 0), int(begins.searchsorted(np.int32(span[1]), "left")))

    regions = np.full(len(ids), Region.PROMPT, np.uint8)
    regions[prompt_size:] = Region.SYNTAX
    for region, span in _earlier_spans(chat, call):
        if region in on:
            regions[tokens(span, _lead(region, on))] = Region.EARLIER
    spans = completion_spans(chat, call)
    for region, span in spans:
        regions[tokens(span, _lead(region, on))] = region

    marks, text = np.zeros(len(ids), np.uint8), call.prompt + call.completion
    for number, name in enumerate(PROTOCOL, 1):
        marker, at = (getattr(chat.markers, name) or "").strip(), len(call.prompt) - 1
        while marker and (at := text.find(marker, at + 1)) >= 0:
            if not any(region != Region.CALL and start <= at < end for region, (start, end) in spans):
                marks[tokens((at, at + len(marker)))] = number
    teacher = np.concatenate([chat.ids(call.teacher_prompt), ids[prompt_size:]])
    starts = np.zeros(len(ids), np.uint8)
    starts[prompt_size - 1] = Start.STEP if call.history and call.history[-1].is_result else Start.TURN
    return Example(task, ids, teacher, regions, marks, starts)
