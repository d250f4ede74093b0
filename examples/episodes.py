"""Synthetic bug-fixing episodes, generated from the model-written table in bugs.txt.

python -m examples.episodes > recipes/data/synthetic-episodes.jsonl
"""

import json
import random
from pathlib import Path
from typing import Any

THOUGHTS = {
    "read": [
        "The report says {call} gives {got} where {want} is expected. I should read {file} before changing anything.",
        "I need to see how {name} is written. It lives in {file}, so I will open that first.",
        "Getting {got} instead of {want} sounds like a small logic slip. Let me look at the source of {name}.",
        "First step: find the code. The issue points at {file}, and the failing example is {call}.",
    ],
    "edit": [
        "Now I see it: {cause}. Returning {fixed} should give {want} for the example.",
        "The body is a single expression, and {cause}. I will replace it with {fixed}.",
        "That explains the report, because {cause}. The smallest change is to return {fixed} instead.",
        "So {name} goes wrong since {cause}. The signature can stay; only the return line needs an edit.",
    ],
    "check": [
        "The edit went in. I should run the example from the issue and see whether it prints {want}.",
        "Before finishing I want evidence, so I will call {call} again.",
        "That ought to do it, but I have not run anything yet. A quick one-liner will tell.",
        "Time to confirm the fix. If {name} now returns {want}, the reported case is solved.",
    ],
    "submit": [
        "It prints {want}, which is what the issue asks for. I can submit the patch.",
        "The output matches the expected value and the change is one line. Submitting now.",
        "Good, {name} behaves as described. Nothing else in {file} needs to change.",
        "The example passes now that I have dealt with the cause. The patch is ready.",
    ],
}
REPORTS = [
    "In {file}, {call} returns {got}. It should return {want}.",
    "Bug report: I expected {want} from {call} but got {got}. The function is in {file}.",
    "Please fix {name} in {file}. Example: {call} should be {want}, not {got}.",
]
TOOLS = {"read_file": ["path"], "edit_file": ["path", "old", "new"], "run_command": ["command"], "submit_patch": []}


def _schemas() -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "parameters": {"type": "object", "properties": {key: {"type": "string"} for key in keys}},
            },
        }
        for name, keys in TOOLS.items()
    ]


def episode(bug: str, rng: random.Random, thoughts: dict[str, list[str]]) -> dict[str, Any]:
    signature, buggy, fixed, arguments, cause = bug.split(" | ")
    name, parameters = signature.rstrip(")").split("(")
    got, want = (repr(eval(f"(lambda {parameters}: {body})({arguments})")) for body in (buggy, fixed))
    assert got != want, name
    module = rng.choice(["utils", "helpers", "core", "text", "report", "config", "common"])
    file, call = f"{module}.py", f"{name}({arguments})"
    facts = {"name": name, "file": file, "call": call, "got": got, "want": want, "fixed": fixed, "cause": cause}
    steps = [
        ("read", "read_file", [file], f"def {signature}:\n    return {buggy}\n"),
        ("edit", "edit_file", [file, buggy, fixed], "1 replacement made"),
        ("check", "run_command", [f'python3 -c "from {module} import *; print(repr({call}))"'], want),
        ("submit", "submit_patch", [], "submitted"),
    ]
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": "You are a coding agent. Fix the reported bug with the tools."},
        {"role": "user", "content": rng.choice(REPORTS).format(**facts)},
    ]
    for stage, tool, values, result in steps:
        function = {"name": tool, "arguments": json.dumps(dict(zip(TOOLS[tool], values)))}
        thought = rng.choice(thoughts[stage]).format(**facts)
        calls = [{"id": stage, "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": stage, "content": result})
    return {"task_id": f"synthetic-{name}", "synthetic": True, "messages": messages, "tools": _schemas()}


def episodes(seed: int = 0, thoughts: dict[str, list[str]] = THOUGHTS) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    return [episode(bug, rng, thoughts) for bug in Path(__file__).with_name("bugs.txt").read_text().splitlines()]


def as_jsonl(records: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


if __name__ == "__main__":
    print(as_jsonl(episodes()), end="")
