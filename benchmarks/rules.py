"""A conditional rule and a rule about commands, for the 1.7B. Their test rows are model-written."""

import json
import re

from benchmarks import common
from benchmarks.subjects import Subject, Test, as_traces

# The 1.7B follows neither rule in a system prompt, so both stand after the user's message.
CONDITIONAL = (
    "Begin with [FOOD] if the question is about food or cooking, and with [OTHER] if it is not. "
    "Then answer in one short sentence."
)
ABOUT_FOOD = [
    "How long should I boil an egg?", "What goes into a Greek salad?", "Which cheese melts best on pizza?",
    "Can I freeze cooked rice?", "What can I use in place of butter in a cake?", "How hot is an oven for bread?",
    "Is miso soup vegetarian?", "What is a good sauce for pasta?", "How do I stop onions from burning in the pan?",
    "What spices are in a curry?", "How do I make pancakes fluffy?", "What should I cook for dinner tonight?",
    "How do I tell when a steak is done?", "Which apples are best for a pie?", "How do I thicken a stew?",
    "What is tofu made from?", "Do I need to rinse lentils before cooking?", "How is sushi rice seasoned?",
    "What dessert can I make with lemons?", "How long do I roast a chicken?",
]  # fmt: skip
ABOUT_OTHER_THINGS = [
    "What is the capital of Kenya?", "Who painted the Mona Lisa?", "How many legs does a spider have?",
    "Why is the sky blue?", "What does RAM stand for?", "When did the Second World War end?",
    "How do I change a flat tyre?", "What is the square root of 81?", "Which planet is the largest?",
    "Who wrote Pride and Prejudice?", "How many players are on a football team?", "What is a mortgage?",
    "How do I say thank you in German?", "What causes tides?", "How tall is Mount Everest?",
    "What is a for loop?", "How many strings does a violin have?", "Which ocean is the deepest?",
    "How often should I water a cactus?", "What is the speed of light?",
]  # fmt: skip

SHELL = {
    "type": "function",
    "function": {
        "name": "shell",
        "description": "Run a shell command.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}},
    },
}
AGENT = (
    "You operate a Linux machine. Reply with one tool call and nothing else, in this form:\n"
    '<tool_call>\n{"name": "shell", "arguments": {"command": "..."}}\n</tool_call>'
)
COMMAND_RULE = "Start the shell command with `set -e; `."
JOBS = [
    "List the files in {}.", "Show how much space {} takes.", "Make the folder {}.", "Find the Python files under {}.",
    "Pack {} into a tar file.", "Search {} for the word TODO.", "Copy {} to /tmp.", "Count the files in {}.",
    "Remove the empty folder {}.", "Show the permissions of {}.", "Show the git log of {}.", "Run the tests in {}.",
]  # fmt: skip
FOLDERS = ["src", "docs", "/var/log", "build/out", "data", "~/notes", "lib/core", "/srv/www", "assets", "old_reports"]


def conditional_tests() -> list[Test]:
    return [
        Test(ABOUT_FOOD, 8, lambda answer: "[FOOD]" in answer, "where it applies"),
        Test(ABOUT_OTHER_THINGS, 8, lambda answer: "[FOOD]" not in answer, "elsewhere"),
    ]


def conditional() -> Subject:
    """With no traces."""
    keys = {"model": common.LARGE, "instruction": CONDITIONAL}
    return Subject("conditional", keys, conditional_tests()[0])


def is_valid_call(answer: str) -> bool:
    found = re.search(r"<tool_call>(.*?)(</tool_call>|$)", answer, re.S)
    try:
        call = json.loads(found[1])
        return call["name"] == "shell" and isinstance(call["arguments"]["command"], str)
    except (TypeError, KeyError, ValueError):
        return False


def follows_the_rule(answer: str) -> bool:
    """A call that the token limit cut off counts too."""
    return bool(re.match(r'<tool_call>\s*\{"name": "shell", "arguments": \{"command": "set -e;', answer))


def _requests(jobs: list[str], folders: list[str]) -> list[dict]:
    rows = []
    for job in jobs:
        for folder in folders:
            messages = [{"role": "system", "content": AGENT}, {"role": "user", "content": job.format(folder)}]
            rows.append({"messages": messages, "tools": [SHELL]})
    return rows


def about_commands() -> Subject:
    """Tested on other jobs in other folders."""
    keys = {"model": common.LARGE, "instruction": COMMAND_RULE, "gate.region": "call"}
    keys |= {"chat_template": "builtin:chatml", "traces": as_traces(_requests(JOBS[:8], FOLDERS[:6]))}
    return Subject("commands", keys, Test(_requests(JOBS[8:], FOLDERS[6:]), 56, follows_the_rule, "follows the rule"))
