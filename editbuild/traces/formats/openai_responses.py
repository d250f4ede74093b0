"""OpenAI Responses items. Consecutive reasoning, message and function-call items are one call."""

from dataclasses import replace
from typing import Any

from editbuild.traces.messages import Episode, Message, get, task_id, text_message, tool_call, tool_schemas

PRIORITY = 4


def _request(record: dict[str, Any]) -> Any:
    return record.get("responses_create_params") or record.get("request") or record


def matches(record: dict[str, Any]) -> bool:
    request = _request(record)
    if not isinstance(request, dict) or "input" not in request or "messages" in request:
        return False
    answered = isinstance(record.get("output"), list) or isinstance(record.get("response"), dict)
    return answered or isinstance(request["input"], list)


def _item(item: Any) -> Message:
    kind = get(item, "type", str) or "message"
    if kind == "message":
        return text_message(get(item, "role", str, required=True), item.get("content"))
    if kind == "reasoning":
        return Message("assistant", reasoning=text_message("user", item.get("content") or item.get("summary")).content)
    if kind == "function_call":
        call = tool_call(get(item, "name", str, required=True), item.get("arguments"), item.get("call_id"))
        return Message("assistant", tool_calls=(call,))
    if kind == "function_call_output":
        return text_message("tool", item.get("output"), tool_call_id=get(item, "call_id", str))
    return Message("tool" if kind.endswith("_output") else "assistant", unsupported=kind[:40])


def _messages(items: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for new in map(_item, items):
        if messages and messages[-1].role == new.role == "assistant":
            old = messages.pop()
            new = replace(
                old,
                content="\n".join(filter(None, [old.content, new.content])),
                reasoning="\n".join(filter(None, [old.reasoning, new.reasoning])),
                tool_calls=old.tool_calls + new.tool_calls,
                unsupported=old.unsupported or new.unsupported,
            )
        messages.append(new)
    return messages


def read(record: dict[str, Any], name: str) -> list[Episode]:
    request, response = _request(record), get(record, "response", dict) or record
    if request.get("previous_response_id"):
        raise ValueError("'previous_response_id' points at history that this record does not hold")
    given = request["input"]
    prompt = [Message("user", given)] if isinstance(given, str) else _messages(get(request, "input", list))
    if instructions := get(request, "instructions", str):
        prompt.insert(0, Message("system", instructions))
    history = len(prompt) if "output" in response else 0
    tools = tool_schemas(request.get("tools") or response.get("tools"))
    return [Episode(prompt + _messages(get(response, "output", list)), tools, task_id(record), history)]
