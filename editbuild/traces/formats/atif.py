"""ATIF trajectories, and the Gemma 4 harness's dialect of them."""

import json
from dataclasses import replace
from typing import Any

from editbuild.traces.messages import Episode, Message, get, task_id, text_message, tool_call, tool_schemas

PRIORITY = 1


def matches(record: dict[str, Any]) -> bool:
    return "steps" in record and ("agent" in record or str(record.get("schema_version")).startswith("ATIF"))


def _agent_message(step: dict[str, Any]) -> Message:
    calls = tuple(
        tool_call(get(call, "function_name", str, required=True), call.get("arguments"), call.get("tool_call_id"))
        for call in get(step, "tool_calls", list)
    )
    said = text_message("assistant", step.get("message"), reasoning=get(step, "reasoning_content", str))
    if get(step, "extra", dict).get("event_type") == "thinking":
        said = replace(said, content="", reasoning=said.content or said.reasoning)
    return replace(said, tool_calls=calls)


def _observations(step: dict[str, Any], role: str) -> list[Message]:
    observation = get(step, "observation", dict)
    return [
        text_message(
            role,
            json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content,
            tool_call_id=get(result, "source_call_id", str),
        )
        for result in get(observation, "results", list) or [observation]
        if (content := get(result, "content", object, required=True)) is not None
    ]


def read(record: dict[str, Any], name: str) -> list[Episode]:
    tools = tool_schemas(get(record, "agent", dict).get("tool_definitions"))
    contexts: list[list[Message]] = [[]]
    for step in get(record, "steps", list, required=True):
        source, messages = get(step, "source", str, required=True), contexts[-1]
        if get(get(step, "extra", dict), "context_management", dict).get("boundary") == "replace":
            # Later calls saw the summary in place of the history.
            contexts.append([m for m in contexts[0][:1] if m.role == "system"] + _observations(step, "user"))
            continue
        if source == "agent":
            said = _agent_message(step)
            last = messages[-1] if messages else said
            if messages and last.reasoning and not (last.content or last.tool_calls or said.reasoning):
                said = replace(said, reasoning=messages.pop().reasoning)  # a thought logged as a step of its own
            messages.append(said)
        elif step.get("message"):
            messages.append(text_message(source, step["message"]))
        answers_a_call = bool(messages) and (bool(messages[-1].tool_calls) or messages[-1].role == "tool")
        messages += _observations(step, "tool" if answers_a_call else "user")
    episodes = [Episode(messages, tools, task_id(record)) for messages in contexts]
    return episodes[:1] + [episode for episode in episodes[1:] if episode.calls]
