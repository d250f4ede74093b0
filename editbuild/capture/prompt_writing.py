"""The model writes the prompts to fit on: some for each part of the instruction, and some on other matters."""

import math
import re
from itertools import chain, zip_longest
from pathlib import Path

from editbuild.capture.processes import Processes
from editbuild.models.generation import Sampling, write
from editbuild.models.runner import Runner
from editbuild.recipe.keys import Recipe
from editbuild.storage.files import json_bytes, write_bytes
from editbuild.storage.reading import read_json
from editbuild.traces.chat import Chat
from editbuild.traces.dataset import chat_for
from editbuild.traces.messages import Message

PER_LIST, LIST_TOKENS, TEMPERATURE = 6, 96, 0.9
USUAL_YIELD = 4.5  # new prompts in a list
MOST_PARTS, FEWEST_LISTS, MOST_ROUNDS = 96, 8, 4
ENOUGH = 0.7  # of the prompts that were wanted; a round for the rest would take nearly as long as the first
LISTED_ITEMS = 6  # a sentence with so many commas is a list, and each item is a part
TOPICS = (
    "cooking", "computers", "history", "health", "money", "travel", "science", "writing an email", "sport", "music",
    "arithmetic", "work", "animals", "programming", "family life", "films and books", "the weather", "home repairs",
    "learning a language", "geography", "shopping", "cars", "small talk", "school", "gardening", "the law", "art",
)  # fmt: skip
AMID_THE_REST = (
    'An assistant works under these instructions:\n"""\n{instruction}\n"""\n\n'
    "Write {count} short, different messages that a user might send to this assistant, each on its own line. "
    "They must all concern this: {part}"
)
BY_ITSELF = (
    'An assistant has been told: "{opening}"\nOne of its notes says: "{part}"\n\n'
    "Write {count} short questions or requests, worded in different ways, that a user might send and for which the "
    "assistant needs this note. The user has not read the note, and does not repeat its details."
)
ON_A_TOPIC = "Write {count} short, different questions or requests for an assistant, one a line. Topic: {part}"
OPENING = '1. "'
_ITEM = re.compile(r'^\s*\d+[.)]\s*["“]?(.*?)["”]?\s*$', re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^\sa-z])|(?<=[。！？])|\n")


def parts_of(instruction: str) -> list[str]:
    """Its sentences, lines and listed items. A long instruction's are joined to their neighbours."""
    parts: list[str] = []
    for sentence in _SENTENCE_END.split(instruction):
        parts += sentence.split(",") if sentence.count(",") >= LISTED_ITEMS else [sentence]
    parts = [part.strip() for part in parts if any(map(str.isalpha, part))] or [instruction]
    size = math.ceil(len(parts) / MOST_PARTS)
    return list(dict.fromkeys(" ".join(parts[start : start + size]) for start in range(0, len(parts), size)))


def listed(text: str, is_finished: bool) -> list[str]:
    """The items of a numbered list. The last one of an unfinished list may have been cut short."""
    items = _ITEM.findall(text if is_finished else text.rpartition("\n")[0])
    return [" ".join(item.split()) for item in items if any(map(str.isalpha, item))]


def _requests(instruction: str, lists: int, turn: int) -> list[str]:
    """One for each list. The fewer parts an instruction has, the more lists are on other matters.

    A part shown by itself gets questions that keep to it. Amid the rest, it gets them in the form that is expected.
    """
    parts = parts_of(instruction)
    on_topics = round(lists / (1 + min(math.sqrt(len(parts)), 6)))
    requests = []
    for number in range(max(lists - on_topics, len(parts))):
        visit, place = divmod(number, len(parts))
        stands_alone = len(parts) > 1 and (visit + place + turn) % 3
        wording = BY_ITSELF if stands_alone else AMID_THE_REST
        requests.append(wording.format(instruction=instruction, opening=parts[0], part=parts[place], count=PER_LIST))
    for number in range(on_topics):
        requests.append(ON_A_TOPIC.format(count=PER_LIST, part=TOPICS[(number + turn * on_topics) % len(TOPICS)]))
    return requests


def as_asked(item: str, instruction: str) -> str | None:
    """Without a heading such as `Message:` from the instruction's examples. None if it only echoes the instruction."""
    heading, colon, rest = item.partition(": ")
    if colon and f"\n{heading}:" in f"\n{instruction}":
        item = rest
    return None if item.casefold().strip(".?! ") in instruction.casefold() else item


def _write_lists(runner: Runner, chat: Chat, requests: list[str], seed: int) -> list[list[str]]:
    asked = []
    for request in requests:
        prompt = chat.render([Message("user", request)])
        asked.append(prompt + (chat.markers.thought_close or "") * chat.opens_thought(prompt) + OPENING)
    lists = []
    for written in write(runner, chat, asked, Sampling(LIST_TOKENS, TEMPERATURE, seed), "writing prompts"):
        is_finished = len(written.tokens) < LIST_TOKENS
        tokens = written.tokens[:-1] if is_finished else written.tokens
        lists.append(listed(OPENING + chat.tokenizer.decode(tokens, skip_special_tokens=True), is_finished))
    return lists


def written_prompts(recipe: Recipe, runner: Runner, count: int, processes: Processes, folder: Path) -> list[str]:
    """Up to `count` distinct prompts of one line each. Each round waits in `folder`, so that a killed run resumes."""
    chat = chat_for(recipe, runner.weights.checkpoint.tokenizer, thinking=False)
    found: dict[str, str] = {}
    lists_written = 0
    for number in range(MOST_ROUNDS):
        path = folder / f"prompts-{number}.json"
        per_list = max(len(found) / lists_written, 1) if number else USUAL_YIELD
        requests = _requests(recipe.instruction, max(math.ceil((count - len(found)) / per_list), FEWEST_LISTS), number)
        lists_written += len(requests)
        if processes.owns(0) and not path.exists():
            write_bytes(path, json_bytes(_write_lists(runner, chat, requests, recipe.seed * MOST_ROUNDS + number)))
        processes.share([path])
        for item in filter(None, chain.from_iterable(zip_longest(*read_json(path)))):  # each list in turn
            if prompt := as_asked(item, recipe.instruction):
                found.setdefault(prompt.casefold(), prompt)
        if len(found) >= (ENOUGH * count if recipe.split.fit is None else count):
            break
    return list(found.values())[:count]
