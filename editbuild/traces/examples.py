"""Tokenized calls with their regions, and how they are stored."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np
from pydantic import Field

from editbuild.errors import InputError
from editbuild.recipe.keys import Markers, RegionNames, as_list
from editbuild.recipe.settings import Table
from editbuild.storage.tensors import TensorFile

PROTOCOL = ("thought_open", "thought_close", "call_open", "end_turn")


class Region(IntEnum):
    """What kind of text a position belongs to."""

    PROMPT = 0
    EARLIER = 1  # target text of an earlier step, still in the prompt: neither ON nor OFF
    SYNTAX = 2
    CALL = 3
    THOUGHT = 4
    REPLY = 5


@dataclass(frozen=True)
class On:
    """The regions in which the edit fires."""

    regions: tuple[Region, ...]

    @classmethod
    def named(cls, names: RegionNames) -> "On":
        """From a recipe's `gate.region`."""
        return cls(tuple(Region[name.upper()] for name in as_list(names)))

    def covers(self, regions: np.ndarray) -> np.ndarray:
        """Which entries of an array of regions are ON."""
        return np.isin(regions, self.regions)

    def __contains__(self, region: Region) -> bool:
        return region in self.regions

    def __str__(self) -> str:
        return " or ".join(region.name.lower() for region in self.regions)


class Setting(IntEnum):
    """What surrounds a call. See `variants.py`."""

    AS_GIVEN = 0
    LONG_TEXT = 1
    LATER_TURN = 2
    OTHER_SYSTEM = 3
    THOUGHT_AS_REPLY = 4


class Start(IntEnum):
    """What a call follows."""

    TURN = 1
    STEP = 2  # after a tool result


@dataclass(frozen=True)
class Example:
    """One call, or several that extend one another. Both versions end in the same completion tokens."""

    task: str
    plain: np.ndarray  # [tokens] as logged
    teacher: np.ndarray  # [tokens + offset] with the instruction
    regions: np.ndarray  # [tokens] a Region per position
    marks: np.ndarray  # [tokens] 1 + index in PROTOCOL on the tokens of a completion's markers
    starts: np.ndarray  # [tokens] a Start on the last prompt token of each call
    setting: Setting = Setting.AS_GIVEN

    @property
    def offset(self) -> int:
        """How much later a completion's token lies in `teacher` than in `plain`."""
        return len(self.teacher) - len(self.plain)

    def predicting(self, on: On) -> np.ndarray:
        """The ON positions whose next token is known."""
        return np.flatnonzero(on.covers(self.regions[:-1]))

    def teacher_through(self, on: On) -> np.ndarray:
        """The teacher's tokens up to its last ON position."""
        at = np.flatnonzero(on.covers(self.regions))
        return self.teacher[: at[-1] + self.offset + 1 if len(at) else 1]

    def extended_by(self, later: "Example") -> "Example | None":
        """`later` with this example's labels, if one pass over it covers both."""
        size = len(self.plain)
        if not (
            np.argmax(later.starts) >= size - 1
            and np.array_equal(later.plain[:size], self.plain)
            and np.array_equal(later.teacher[: len(self.teacher)], self.teacher)
            and later.offset == self.offset
        ):
            return None
        regions, marks, starts = (
            np.concatenate([np.maximum(old, new[:size]), new[size:]])
            for old, new in [(self.regions, later.regions), (self.marks, later.marks), (self.starts, later.starts)]
        )
        return Example(self.task, later.plain, later.teacher, regions, marks, starts)


class TaskSplit(Table):
    """Task ids by part."""

    fit: list[str]
    tune: list[str]
    test: list[str]


class DatasetInfo(Table):
    """How the examples were made, and what was left out."""

    split: TaskSplit
    region: RegionNames
    thinking: bool
    markers: Markers
    template: str
    counts: dict[str, int]
    dropped: dict[str, int]
    notes: list[str]
    written_prompts: list[str] = Field(default_factory=list)
    """Those that the model wrote itself."""

    @property
    def on(self) -> On:
        """Where the edit fires."""
        return On.named(self.region)

    def shareable_dropped(self) -> dict[str, int]:
        """Without the detail after a reason's colon or in its brackets, which may quote the trace."""
        counts: Counter[str] = Counter()
        for reason, count in self.dropped.items():
            counts[re.split(r": | \(", reason)[0]] += count
        return dict(counts)


_FIELDS = {"plain": np.int32, "teacher": np.int32, "regions": np.uint8, "marks": np.uint8, "starts": np.uint8}


def _is_sound(example: Example) -> bool:
    if not (len(example.plain) and len(example.teacher)) or min(example.plain.min(), example.teacher.min()) < 0:
        return False
    written = np.flatnonzero(example.regions > Region.EARLIER)
    return example.regions.max() <= max(Region) and bool((written + example.offset >= 0).all())


@dataclass(frozen=True)
class Dataset:
    """The examples of all parts, grouped by task."""

    info: DatasetInfo
    examples: list[Example]
    variants: list[Example] = field(default_factory=list)
    """Some of the examples again, in other settings."""

    def part(self, name: str) -> list[Example]:
        """The examples of `fit`, `tune` or `test`."""
        return self._among(name, self.examples)

    def variants_of(self, name: str) -> list[Example]:
        """The variants of a part's examples."""
        return self._among(name, self.variants)

    def _among(self, name: str, examples: list[Example]) -> list[Example]:
        tasks = set(getattr(self.info.split, name))
        return [example for example in examples if example.task in tasks]

    def arrays(self) -> dict[str, np.ndarray]:
        """As they are stored."""
        arrays = _as_arrays(self.examples, "tokens", self.info.split)
        if self.variants:
            arrays |= _as_arrays(self.variants, "variants", self.info.split)
            arrays["variants.settings"] = np.array([example.setting for example in self.variants], np.uint8)
        return arrays

    @classmethod
    def read(cls, info: DatasetInfo, file: TensorFile) -> "Dataset":
        """The inverse of `arrays`, for a file that may be damaged."""
        examples, variants = _read_examples(file, "tokens", info.split), []
        if len({example.task for example in examples} & {*info.split.fit}) < 2:
            raise InputError(f"{file.path}: the stored tokens and their labels do not fit together")
        if "variants.settings" in file.names:
            found = _read_examples(file, "variants", info.split)
            for example, number in zip(found, file.array("variants.settings", np.uint8, (len(found),))):
                if number > max(Setting):
                    raise InputError(f"{file.path}: variants.settings holds an unknown setting")
                variants.append(replace(example, setting=Setting(number)))
        return cls(info, examples, variants)


def _as_arrays(examples: list[Example], prefix: str, split: TaskSplit) -> dict[str, np.ndarray]:
    numbers = {task: number for number, task in enumerate(split.fit + split.tune + split.test)}
    index = np.array([(numbers[s.task], len(s.plain), len(s.teacher)) for s in examples], np.int64)
    joined = {name: np.concatenate([getattr(s, name) for s in examples]) for name in _FIELDS}
    return {f"{prefix}.{name}": array for name, array in joined.items()} | {f"{prefix}.index": index.ravel()}


def _read_examples(file: TensorFile, prefix: str, split: TaskSplit) -> list[Example]:
    tasks = split.fit + split.tune + split.test
    index = file.array(f"{prefix}.index", np.int64)
    if index.size % 3 or not index.size or index.min() < 0 or index.ravel()[::3].max() >= len(tasks):
        raise InputError(f"{file.path}: {prefix}.index does not match the task split")
    numbers, plain, teacher = index.reshape(-1, 3).T
    columns = []
    for name, dtype in _FIELDS.items():
        ends = np.cumsum(teacher if name == "teacher" else plain)
        columns.append(np.split(file.array(f"{prefix}.{name}", dtype, (ends[-1],)), ends[:-1]))
    examples = [Example(tasks[number], *arrays) for number, *arrays in zip(numbers, *columns)]
    if not all(map(_is_sound, examples)):
        raise InputError(f"{file.path}: the stored tokens and their labels do not fit together")
    return examples


def by_task(examples: list[Example]) -> dict[str, list[Example]]:
    """Examples by task id, in their order."""
    tasks: dict[str, list[Example]] = {}
    for example in examples:
        tasks.setdefault(example.task, []).append(example)
    return tasks
