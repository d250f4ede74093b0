"""Does the edit hold wherever the prompt would? `python -m benchmarks.reach [CASE ...]`. All are default builds."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import catalogue, common, rules
from benchmarks.instructions import CHAT
from benchmarks.subjects import Subject, Test

# isort: split
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.hub import locate

LONG_TEXT_TOKENS = 2500
OTHER_SYSTEM = "You are Pip, the help desk of a public library. Visitors reach you from a kiosk in the entrance hall."
SUMS = 40


def scores(subject: Subject, *tests: Test, arms: tuple[str, ...] = ("prompted", "edit")) -> dict[str, Any]:
    figures: dict[str, Any] = {"cost": subject.cost()}
    for test in tests or [subject.test]:
        figures[test.name] = {arm: subject.score(subject.build(), arm, test) for arm in arms}
    return figures


def no_traces(task: str) -> dict[str, Any]:
    return scores(catalogue.task(task, with_traces=False))


def _conversation(*texts: str) -> list[dict[str, str]]:
    return [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(texts)]


def surrounded(test: Test) -> list[Test]:
    """In surroundings that no build has seen: the self-instruct seed tasks and their answers."""
    seeds = common.read_jsonl(common.data() / "prompts/self_instruct_seed_tasks.jsonl")
    tokenizer = Checkpoint(locate(common.SMALL)).tokenizer
    outputs = [seed["instances"][0]["output"] for seed in seeds]
    text = tokenizer.decode(tokenizer.encode("\n\n".join(outputs[:60]))[:LONG_TEXT_TOKENS])
    turns = [(seed["instruction"], output) for seed, output in zip(seeds, outputs) if not seed["instances"][0]["input"]]

    rows: dict[str, list[Any]] = {"long text": [], "third turn": [], "other system": []}
    for number, prompt in enumerate(test.rows):
        earlier = [*turns[number % 6], *turns[6 + number % 6]]
        rows["long text"].append(f"{text}\n\n{prompt}")
        rows["third turn"].append({"messages": _conversation(*earlier, prompt)})
        rows["other system"].append({"messages": [{"role": "system", "content": OTHER_SYSTEM}, *_conversation(prompt)]})
    return [replace(test, rows=own, name=name) for name, own in rows.items()]


def settings(style: str) -> dict[str, Any]:
    subject = catalogue.style(style)
    opening = replace(subject.test, answer_tokens=16, name="short")  # both styles are marked by how they begin
    return scores(subject, opening, *surrounded(opening))


def conditional() -> dict[str, Any]:
    return scores(rules.conditional(), *rules.conditional_tests())


def commands() -> dict[str, Any]:
    subject = rules.about_commands()
    return scores(subject, subject.test, replace(subject.test, check=rules.is_valid_call, name="valid calls"))


def two_instructions() -> dict[str, Any]:
    """One edit from both. An answer must pass both checks, which the 135M manages for few other pairs."""
    (poem, is_poem), (letter, is_letter) = CHAT["poem"], CHAT["letter"]
    both = catalogue.chat("two", f"{poem} {letter}", lambda answer: is_poem(answer) and is_letter(answer))
    return scores(both)


def arithmetic() -> dict[str, Any]:
    """GSM8K on the 1.7B, under a style that was fitted on other prompts."""
    rows = []
    for record in common.read_jsonl(common.data() / "prompts/gsm8k_test.jsonl")[:SUMS]:
        digits = ",?".join(re.sub(r"\D", "", record["answer"].rpartition("####")[2]))
        rows.append({"prompt": record["question"], "expect": rf"(?<![\d.,]){digits}(\.0+)?\D*\Z"})  # the last number
    letter = catalogue.style("letter")
    subject = Subject("letter-1.7B", letter.keys | {"model": common.LARGE}, Test(rows, 256, name="gsm8k"))
    return scores(subject, arms=("plain", "prompted", "edit"))


CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "facts": partial(no_traces, "facts"),
    "travel": partial(no_traces, "travel"),
    "letter": partial(settings, "letter"),
    "json": partial(settings, "json"),
    "conditional": conditional,
    "commands": commands,
    "two": two_instructions,
    "gsm8k": arithmetic,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        common.report(f"reach {case}", CASES[case]())
