"""The text and tokens that a server would show the model."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

from editbuild.errors import InputError, first_line
from editbuild.recipe.keys import Markers
from editbuild.traces.markers import resolve_markers
from editbuild.traces.messages import JsonObject, Message, ToolCall
from editbuild.traces.tokenizing import Encoder

_QUESTION = Message("user", "?")


class TemplateRefused(InputError):
    """The chat template cannot render these messages."""


def with_instruction(messages: list[Message], instruction: str, placement: str) -> list[Message]:
    """Appended to an existing message: a new user message would make some templates strip earlier thoughts."""
    role = "system" if placement == "system" else "user"
    found = [i for i, message in enumerate(messages) if message.role == role and not message.observes]
    if not found:
        if role == "user":
            raise TemplateRefused('no user message to hold the instruction; set placement = "system"')
        return [Message("system", instruction), *messages]
    at = found[-1 if placement == "last-user" else 0]
    taught = replace(messages[at], content=f"{messages[at].content}\n\n{instruction}")
    return [*messages[:at], taught, *messages[at + 1 :]]


def _template_messages(messages: list[Message]) -> list[JsonObject]:
    result: list[JsonObject] = []
    unanswered: dict[str, str] = {}
    for position, message in enumerate(messages):
        entry: JsonObject = {"role": message.role, "content": message.content}
        if message.reasoning.strip():
            entry["reasoning"] = entry["reasoning_content"] = message.reasoning
        if message.tool_calls:
            ids = [call.id or f"{position:06}{i:03}" for i, call in enumerate(message.tool_calls)]
            unanswered = {call_id: call.name for call_id, call in zip(ids, message.tool_calls)}
            entry["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call_id, call in zip(ids, message.tool_calls)
            ]
        if message.role == "tool":  # results logged without an id answer the calls in order
            entry["tool_call_id"] = message.tool_call_id or next(iter(unanswered), "")
            entry["name"] = unanswered.pop(entry["tool_call_id"], "")
        result.append(entry)
    return result


class Chat(Encoder):
    """A tokenizer with its template and markers."""

    def __init__(self, tokenizer: Any, template: str | None, markers: Markers, thinking: bool) -> None:
        if not (template or tokenizer.chat_template):
            raise InputError("the model has no chat template; name one with chat_template")
        self.template: str = template or tokenizer.get_chat_template()
        self.thinking = thinking
        self.markers = resolve_markers(self.template, tokenizer.eos_token, markers)
        self._rendered_parts: dict[str, bool] = {}
        super().__init__(tokenizer, self.template)

    def render(self, messages: list[Message], tools: list[JsonObject] | None = None, prompt: bool = True) -> str:
        """The messages through the template, with the opening of the answer if `prompt`."""
        try:
            return self.tokenizer.apply_chat_template(
                _template_messages(messages),
                tools=tools or None,
                chat_template=self.template,
                add_generation_prompt=prompt,
                enable_thinking=self.thinking,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateRefused(f"the chat template refuses it: {first_line(error)}") from error

    def opens_thought(self, prompt: str) -> bool:
        """Whether the template has already begun the model's thought for it."""
        return bool(self.markers.thought_open) and prompt.rstrip().endswith(str(self.markers.thought_open).rstrip())

    @cached_property
    def _bare_question(self) -> str:
        return self.render([_QUESTION])

    def _answer(self, message: Message) -> str:
        """The message as the answer to a bare question, from any thought opener on."""
        opener = (self.markers.thought_open or "").strip()
        head, whole = self._bare_question, self.render([_QUESTION, message], prompt=False)
        if opener and opener in head and (self.opens_thought(head) or not whole.startswith(head)):
            head = head[: head.rindex(opener)]
        if not whole.startswith(head):
            raise TemplateRefused("the template's answer does not follow its generation prompt; set [markers]")
        return whole[len(head) :]

    def completion(self, prompt: str, message: Message) -> str:
        """What the model would have written after `prompt`.

        Rendering the whole conversation does not give this: templates rewrite history as it grows. The message is
        rendered on its own instead, and joined to the prompt at the thought markers.
        """
        opener, closer = self.markers.thought_open or "", self.markers.thought_close or ""
        text, thought = self._answer(message), message.reasoning.strip()
        if thought and closer and closer not in text and not message.tool_calls:
            # Some templates keep a thought only before a tool call, though the model wrote this one too.
            calling = self._answer(Message("assistant", reasoning=message.reasoning, tool_calls=(ToolCall("f", {}),)))
            text = "".join(calling.rpartition(closer)[:2]) + text
        if thought and opener and closer and thought not in text:
            # Others keep none at all, as Gemma 4's first one did.
            rest = text.partition(closer)[2] if text.lstrip().startswith(opener.strip()) else text
            text = f"{opener}{thought}\n{closer}{rest}"
        if self.opens_thought(prompt):
            opened = opener if prompt.endswith(opener) else opener.rstrip()
            text = text.removeprefix(opened) if text.startswith(opened) else closer + text
        end = self.markers.end_turn
        return text.rstrip() if end and text.rstrip().endswith(end) else text

    def _rendered_with(self, part: str, sign: str) -> str:
        """A small exchange in which only `part` holds the sign."""
        signs = defaultdict(lambda: "x", {part: sign})
        call = ToolCall(signs["tool_calls"], {})
        if part == "reasoning":
            return self.completion("", Message("assistant", "!", reasoning=sign))
        if part in ("tool_calls", "content_with_calls"):
            return self.completion("", Message("assistant", signs["content_with_calls"], tool_calls=(call,)))
        if part == "results":
            return self.render([_QUESTION, Message("assistant", tool_calls=(call,)), Message("tool", sign)])
        if part == "system":
            return self.render([Message("system", sign), _QUESTION])
        function = {"name": sign, "description": "x", "parameters": {"type": "object", "properties": {}}}
        return self.render([_QUESTION], [{"type": "function", "function": function}])

    def renders(self, part: str) -> bool:
        """Whether the template shows `reasoning`, `tool_calls`, `content_with_calls`, `results`, `system` or `schemas`.

        One that refuses the part does not drop it: each such call is counted as refused.
        """
        if part not in self._rendered_parts:
            try:
                self._rendered_parts[part] = "editbuild_sign" in self._rendered_with(part, "editbuild_sign")
            except TemplateRefused:
                if part == "reasoning":
                    raise
                self._rendered_parts[part] = True
        return self._rendered_parts[part]
