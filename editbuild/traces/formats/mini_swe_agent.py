"""mini-swe-agent trajectories: reasoning aloud, then a command in a code fence."""

import re
from dataclasses import replace
from typing import Any

from editbuild.traces.formats import openai_chat
from editbuild.traces.messages import Episode, Message, get, task_id

PRIORITY = 1
_FENCE = re.compile(r"```(?:bash|mswea_bash_command)[ \t]*\n")


def matches(record: dict[str, Any]) -> bool:
    return str(record.get("trajectory_format")).startswith("mini-swe-agent")


def _message(raw: dict[str, Any]) -> Message:
    message = openai_chat.message(raw)
    if message.role != "assistant":
        return message
    choices = get(get(get(raw, "extra", dict), "response", dict), "choices", list)
    served = openai_chat.message(get(choices[0], "message", dict, required=True)) if choices else message
    fence = _FENCE.search(message.content)
    action = message.content[fence.start() :].strip() if fence else ""
    return replace(message, reasoning=message.reasoning or served.reasoning, action=action, thinks_aloud=True)


def read(record: dict[str, Any], name: str) -> list[Episode]:
    messages = [
        _message(raw) for raw in get(record, "messages", list, required=True) if get(raw, "role", str) != "exit"
    ]
    return [Episode(messages, task_id=task_id(record))]
