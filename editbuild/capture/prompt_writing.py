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
from editbuild.traces.written import parts_of

PER_LIST, LIST_TOKENS, TEMPERATURE = 8, 96, 0.9
USUAL_YIELD = 5  # new prompts in a list
FEWEST_LISTS, MOST_ROUNDS = 8, 4
STATEMENT_WORDS = 3  # a shorter part is a name or a label
ENOUGH = 0.7  # of the prompts that were wanted; a round for the rest would take nearly as long as the first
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
ASKING_FOR_IT = (
    'An assistant knows this: "{part}"\n\n'
    "A user wants to know exactly that. Write {count} different ways to ask the assistant for it, in a few words each, "
    'addressing it as "you". Do not include the answer.'
)
ON_A_TOPIC = "Write {count} short, different questions or requests for an assistant, one a line. Topic: {part}"
OPENING = '1. "'
_ITEM = re.compile(r'^\s*\d+[.)]\s*["“]?(.*?)["”]?\s*$', re.MULTILINE)


def listed(text: str, is_finished: bool) -> list[str]:
    """The items of a numbered list. The last one of an unfinished list may have been cut short."""
    items = _ITEM.findall(text if is_finished else text.rpartition("\n")[0])
    return [" ".join(item.split()) for item in items if any(map(str.isalpha, item))]


def _wordings(parts: list[str], place: int) -> tuple[str, ...]:
    """Amid the rest, a part gets messages in the form that is expected. By itself, it gets ones that keep to it.

    A fact is learnt only from short, direct questions that do not give it away, and it takes many.
    """
    if len(parts) == 1:
        return (AMID_THE_REST,)
    if len(parts[place].split()) < STATEMENT_WORDS:
        return BY_ITSELF, BY_ITSELF, AMID_THE_REST
    return ASKING_FOR_IT, BY_ITSELF, ASKING_FOR_IT, AMID_THE_REST, ASKING_FOR_IT


def _requests(instruction: str, lists: int, turn: int) -> list[str]:
    """One for each list. The fewer parts an instruction has, the more lists are on other matters."""
    parts = parts_of(instruction)
    on_topics = round(lists / min(1 + len(parts) / 2, 10))
    requests = []
    for number in range(max(lists - on_topics, len(parts))):
        visit, place = divmod(number, len(parts))
        wordings = _wordings(parts, place)
        wording = wordings[(visit + place + turn) % len(wordings)]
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
