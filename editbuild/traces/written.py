"""When the model has to write prompts itself, and how they join the traces."""

from editbuild.recipe.keys import Recipe
from editbuild.storage.files import digest
from editbuild.traces.messages import Episode, Message
from editbuild.traces.store import Traces

FEW_PROMPTS = 48
WRITTEN_FIT, WRITTEN_TUNE, WRITTEN_TEST = 208, 24, 32


def prompts_missing(recipe: Recipe, traces: Traces) -> int:
    """How many to write: all if there are no traces, and some if the default method gets only a few bare prompts."""
    sizes, real = recipe.split, len(traces.tasks)
    has_few = real < FEW_PROMPTS and not traces.found["completions"] and sizes.fit is None
    if real and not (has_few and recipe.write.entry.learns_from_teacher_text):
        return 0
    wanted = 0
    for size, default in zip((sizes.fit, sizes.tune, sizes.test), (WRITTEN_FIT, WRITTEN_TUNE, WRITTEN_TEST)):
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
