"""What a recipe would capture, and at what cost, from the tokenizer and config alone."""

import importlib
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from editbuild.models.hub import locate
from editbuild.recipe.keys import Recipe, RegionNames
from editbuild.results.cost import Cost
from editbuild.traces.background import read_traces_while
from editbuild.traces.dataset import obstacle, prepare
from editbuild.traces.examples import Example, Region
from editbuild.traces.written import add_written, prompts_missing

if TYPE_CHECKING:
    from editbuild.models.checkpoint import Checkpoint


class Span(TypedDict):
    """A run of tokens in one region."""

    region: str
    text: str


class Sample(TypedDict):
    """One example as the model will see it."""

    task: str
    spans: list[Span]


class Unread(TypedDict):
    """Text in one field of the logs that no call holds."""

    characters: int
    records: int


class Inspection(TypedDict):
    """The result of `inspect`. The first four counts are over all that was read, the next three over what is used."""

    tasks: int
    calls: int
    thoughts: int
    tool_calls: int
    used: int
    before_first_edit: int
    after_first_edit: int
    region: RegionNames
    thinking: bool
    markers: dict[str, str]
    split: dict[str, list[str]]
    dropped: dict[str, int]
    unread: dict[str, Unread]
    notes: list[str]
    cannot_build: str | None
    tokens: dict[str, int]
    cost: Cost
    samples: list[Sample]


def _sample(example: Example, checkpoint: "Checkpoint") -> Sample:
    spans, start = [], 0
    for region, run in groupby(example.regions.tolist()):
        end = start + len(list(run))
        text = checkpoint.tokenizer.decode(example.plain[start:end].tolist())
        spans.append(Span(region=Region(region).name.lower(), text=text))
        start = end
    return Sample(task=example.task, spans=spans)


def inspect(recipe: Recipe | str | Path, overrides: Mapping[str, object] | None = None) -> Inspection:
    """Counts over all that was read, the split, tokens by region, sample calls, and the cost of capture."""
    recipe = Recipe.of(recipe, overrides)
    traces = read_traces_while(recipe, lambda: importlib.import_module("editbuild.cost"))
    from editbuild.cost import estimate_cost
    from editbuild.models.checkpoint import Checkpoint

    missing = prompts_missing(recipe, traces)
    add_written(traces, [f"(The model will write prompt number {number + 1} here.)" for number in range(missing)])
    checkpoint = Checkpoint(locate(recipe.model_location, recipe.revision, weights=False))
    dataset = prepare(recipe, traces, checkpoint.tokenizer, checkpoint.text_config.max_position_embeddings)
    info, counts = dataset.info, dataset.info.counts
    tokens = np.zeros(len(Region), int)
    for example in dataset.examples:
        tokens += np.bincount(example.regions, minlength=len(Region))
    unread = {}
    for name, characters in traces.unread_characters.most_common():
        unread[name] = Unread(characters=characters, records=traces.unread_records[name])
    return Inspection(
        tasks=counts["tasks"],
        calls=counts["calls"],
        thoughts=counts["thoughts"],
        tool_calls=counts["tool_calls"],
        used=counts["used"],
        before_first_edit=counts["before_first_edit"],
        after_first_edit=counts["after_first_edit"],
        region=info.region,
        thinking=info.thinking,
        markers=info.markers.model_dump(exclude_none=True),
        split=info.split.model_dump(),
        dropped=info.dropped,
        unread=unread,
        notes=info.notes,
        cannot_build=obstacle(dataset, recipe),
        tokens={region.name.lower(): int(tokens[region]) for region in Region},
        cost=estimate_cost(recipe, checkpoint, dataset),
        samples=[_sample(example, checkpoint) for example in dataset.examples[:2]],
    )
