"""SWE-agent trajectories. The file is named after its task."""

from dataclasses import replace
from typing import Any

from editbuild.traces.formats import openai_chat
from editbuild.traces.messages import Episode, Message, get, task_id

PRIORITY = 1


def matches(record: dict[str, Any]) -> bool:
    return "history" in record and "trajectory" in record


def _message(raw: dict[str, Any]) -> Message:
    message = openai_chat.message(raw)
    if message.role != "assistant":
        return replace(
            message, tool_call_id=message.tool_call_id or "".join(map(str, get(raw, "tool_call_ids", list)[:1]))
        )
    action = ""
    if not message.tool_calls and get(raw, "action", str):
        action = message.content.strip().removeprefix(get(raw, "thought", str).strip()).strip()
    return replace(message, action=action, thinks_aloud=True)


def read(record: dict[str, Any], name: str) -> list[Episode]:
    history = get(record, "history", list, required=True)
    messages = [_message(raw) for raw in history]
    demonstration = max((i + 1 for i, raw in enumerate(history) if raw.get("is_demo")), default=0)
    task = task_id(record) or (name.partition(".traj")[0] if ".traj" in name else None)
    return [Episode(messages, task_id=task, history=demonstration)]
