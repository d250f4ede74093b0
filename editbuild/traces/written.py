"""When the model has to write prompts itself, and how they join the traces."""

import math
import re

from editbuild.recipe.keys import Recipe
from editbuild.storage.files import digest
from editbuild.traces.messages import Episode, Message
from editbuild.traces.store import Traces

FEW_PROMPTS = 48
FIT_PER_PART, FEWEST_FIT, MOST_FIT = 28, 128, 384
WRITTEN_TUNE, WRITTEN_TEST = 24, 32
MOST_PARTS = 96
LISTED_ITEMS = 6  # a sentence with so many commas is a list, and each item is a part
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^\sa-z])|(?<=[。！？])|\n")


def parts_of(instruction: str) -> list[str]:
    """Its sentences, lines and listed items. A long instruction's are joined to their neighbours."""
    parts: list[str] = []
    for sentence in _SENTENCE_END.split(instruction):
        parts += sentence.split(",") if sentence.count(",") >= LISTED_ITEMS else [sentence]
    parts = [part.strip() for part in parts if any(map(str.isalpha, part))] or [instruction]
    size = math.ceil(len(parts) / MOST_PARTS)
    return list(dict.fromkeys(" ".join(parts[start : start + size]) for start in range(0, len(parts), size)))


def prompts_missing(recipe: Recipe, traces: Traces) -> int:
    """How many to write: all if there are no traces, and some if the default method gets only a few bare prompts."""
    sizes, real = recipe.split, len(traces.tasks)
    has_few = real < FEW_PROMPTS and not traces.found["completions"] and sizes.fit is None
    if real and not (has_few and recipe.write.entry.learns_from_teacher_text):
        return 0
    fit, wanted = min(max(FIT_PER_PART * len(parts_of(recipe.instruction)), FEWEST_FIT), MOST_FIT), 0
    for size, default in zip((sizes.fit, sizes.tune, sizes.test), (fit, WRITTEN_TUNE, WRITTEN_TEST)):
        wanted += default if size is None else size
    return max(wanted - real, 0)


def add_written(traces: Traces, prompts: list[str]) -> None:
    """Each becomes a task, under the system message and the tools of the first real one."""
    if not prompts:
        return
    real = [next(traces.tasks.episodes(task)) for task in traces.tasks]
    asked = {episode.messages[-1].content.casefold() for episode in real}
    like = real[0] if real else Episode([])
    system = [message for message in like.messages[:1] if message.role == "system"]
    for prompt in prompts:
        if prompt.casefold() not in asked:
            task, messages = f"written-{digest(prompt)[:12]}", [*system, Message("user", prompt)]
            traces.written[task] = prompt
            traces.add([Episode(messages, like.tools, task, history=len(messages), asks=True)])
    beside = f" beside the {len(real)} that were given" if real else ", since the recipe names no traces"
    traces.notes.append(f"the model writes {len(traces.written)} prompts{beside}; see the build's inputs/prompts.txt")
