"""OpenAI chat: a whole conversation, or one request with its response."""

from typing import Any

from editbuild.traces.messages import (
    Episode,
    Message,
    embedded_json,
    get,
    task_id,
    text_message,
    tool_call,
    tool_schemas,
)

PRIORITY = 5


def _request(record: dict[str, Any]) -> Any:
    request = record if "messages" in record else embedded_json(record.get("request", record))
    return request.get("body", request) if isinstance(request, dict) else {}


def matches(record: dict[str, Any]) -> bool:
    request = _request(record)
    return isinstance(request, dict) and "messages" in request


def message(raw: Any) -> Message:
    role = get(raw, "role", str, required=True)
    calls = []
    for call in get(raw, "tool_calls", list) or ([raw["function_call"]] if raw.get("function_call") else []):
        function = get(call, "function", dict) or call
        calls.append(tool_call(get(function, "name", str, required=True), function.get("arguments"), call.get("id")))
    return text_message(
        role,
        raw.get("content"),
        reasoning=get(raw, "reasoning_content", str) or get(raw, "reasoning", str),
        tool_calls=tuple(calls),
        tool_call_id=str(raw.get("tool_call_id") or ""),
    )


def read(record: dict[str, Any], name: str) -> list[Episode]:
    request = _request(record)
    messages = [message(raw) for raw in get(request, "messages", list, required=True)]
    tools, task = tool_schemas(request.get("tools") or request.get("functions")), task_id(record) or task_id(request)
    if "response" not in record:
        return [Episode(messages, tools, task)]
    response = record["response"] or {}
    if isinstance(response, str) and not isinstance(embedded_json(response), dict):
        replies = [[Message("assistant", response)]]
    else:
        response = embedded_json(response)
        choices = get(get(response, "body", dict) or response, "choices", list)
        replies = [[message(get(choice, "message", dict, required=True))] for choice in choices]
    return [Episode(messages + reply, tools, task, history=len(messages)) for reply in replies or [[]]]
