"""Choosing tokens by hash, so that the choice does not depend on order, sharding or resuming."""

from dataclasses import dataclass

import numpy as np

from editbuild.storage.files import digest
from editbuild.traces.examples import Example, On, Region


@dataclass(frozen=True)
class Sample:
    """Chosen positions, ordered by example and position. Each array is [tokens]."""

    examples: np.ndarray
    positions: np.ndarray
    regions: np.ndarray
    tasks: np.ndarray

    def only(self, rows: np.ndarray) -> "Sample":
        """The tokens that `rows` selects."""
        return Sample(self.examples[rows], self.positions[rows], self.regions[rows], self.tasks[rows])


def _hashes(example: Example, seed: int) -> np.ndarray:
    """One per position, of the task and all tokens so far. Calls that share a prefix share its hashes."""

    def mix(values: np.ndarray) -> np.ndarray:  # SplitMix64's finaliser
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
        return values ^ (values >> np.uint64(31))

    placed = example.plain.astype(np.uint64) + (np.arange(1, len(example.plain) + 1, dtype=np.uint64) << np.uint64(32))
    return mix(np.cumsum(mix(placed)) + np.uint64(int(digest(seed, example.task)[:16], 16)))


def _strata(examples: list[Example], on: On, most: int, seed: int) -> dict[str, np.ndarray]:
    """For each kind of token, the `most` with the lowest hashes, as rows of hash, example and position."""
    strata = dict.fromkeys(("on", "first", "completion", "prompt"), np.empty((0, 3), np.uint64))
    for number, example in enumerate(examples):
        regions, positions = example.regions, np.arange(len(example.plain), dtype=np.uint64)
        rows = np.column_stack([_hashes(example, seed), np.full_like(positions, number), positions])
        members = {
            "on": on.covers(regions),
            "first": (positions == 0) & (regions == Region.PROMPT),
            "completion": (regions > Region.EARLIER) & ~on.covers(regions),
            "prompt": (positions > 0) & (regions == Region.PROMPT),
        }
        for name, mask in members.items():
            merged = np.concatenate([strata[name], rows[mask]])
            _, lowest_first = np.unique(merged[:, 0], return_index=True)
            strata[name] = merged[lowest_first[:most]]
    return strata


def sample_tokens(examples: list[Example], on: On, on_count: int, off_count: int, seed: int) -> Sample:
    """ON tokens uniformly. OFF tokens half from completions, which are few and sit next to the ON ones."""
    strata = _strata(examples, on, max(on_count, off_count), seed)
    starts = strata["first"][: min(4, off_count // 8)]
    room = off_count - len(starts)
    completion = strata["completion"][: max(room // 2, room - len(strata["prompt"]))]
    chosen = np.concatenate([strata["on"][:on_count], starts, completion, strata["prompt"][: room - len(completion)]])

    numbers, positions = chosen[np.lexsort((chosen[:, 2], chosen[:, 1])), 1:].astype(np.int64).T
    regions = [examples[number].regions[position] for number, position in zip(numbers, positions)]
    return Sample(numbers, positions, np.array(regions, np.uint8), task_numbers(examples)[numbers])


def task_numbers(examples: list[Example]) -> np.ndarray:
    """[examples] a number for each one's task, counted in order of appearance."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(example.task, len(numbers)) for example in examples], np.int32)
