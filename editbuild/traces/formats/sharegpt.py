"""ShareGPT conversations, with LLaMA-Factory's function calls."""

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

PRIORITY = 1
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "observation": "tool"}


def matches(record: dict[str, Any]) -> bool:
    return "conversations" in record


def _message(turn: Any) -> Message:
    speaker = get(turn, "from", str, required=True)
    if speaker != "function_call":
        return text_message(_ROLES.get(speaker, speaker), turn.get("value"))
    calls = embedded_json(turn.get("value"))
    return Message(
        "assistant",
        tool_calls=tuple(
            tool_call(get(call, "name", str, required=True), call.get("arguments"))
            for call in (calls if isinstance(calls, list) else [calls])
        ),
    )


def read(record: dict[str, Any], name: str) -> list[Episode]:
    system = [Message("system", text)] if (text := get(record, "system", str)) else []
    turns = [_message(turn) for turn in get(record, "conversations", list, required=True)]
    return [Episode(system + turns, tool_schemas(record.get("tools")), task_id(record))]
