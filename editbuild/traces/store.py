"""Episodes by task. Their text waits in a private temporary file, so memory holds only the tasks in use."""

import io
import pickle
import re
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from editbuild.errors import InputError
from editbuild.storage.files import digest
from editbuild.traces.messages import Episode, JsonObject

MAX_RECORDS = 500_000
SELF_CONTAINED_REQUEST_CHARS = 200
_IN_MEMORY_BYTES = 2**22
_SLICE_CHARS = 2**20
_DIGITS_AND_SPACE = re.compile(r"[\d\s]+")


class Spool:
    """Values put aside, each fetched again by its place."""

    def __init__(self, on_disk: bool = False) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115  closed with this object
        if on_disk:
            self._file.rollover()
        self._count = 0
        weakref.finalize(self, self._file.close)

    def put(self, value: object) -> int:
        """Store a value, and return its place."""
        self._count += 1
        if self._count > MAX_RECORDS:
            raise InputError(f"traces: more than the limit of {MAX_RECORDS:,} records; a sample of them will do")
        place = self._file.seek(0, io.SEEK_END)
        self._file.write(pickle.dumps(value))
        return place

    def flush(self) -> None:
        """Let another process that has the file see all that was put."""
        self._file.flush()

    def get(self, place: int) -> Any:
        """The value that was stored at `place`."""
        self._file.seek(place)
        return pickle.load(self._file)


def count_calls(episodes: list[Episode]) -> int:
    """A prompt, and a request that got no response, are one call each."""
    return sum(len(episode.calls) or 1 for episode in episodes)


def _single_spaced(text: str) -> str:
    """In slices, because a list of all the words takes ten times the memory of the text."""
    if len(text) <= _SLICE_CHARS:
        return " ".join(text.split())
    slices = []
    for start in range(0, len(text), _SLICE_CHARS):
        slices.append(" ".join(text[start : start + _SLICE_CHARS].split()))
    return " ".join(filter(None, slices))


def _opening(episode: Episode) -> str:
    """A task is what was asked. A short request may rely on the system message, whose digits (dates) vary."""
    said: dict[str, list[str]] = {"user": [], "system": [], "tool": []}
    for message in episode.messages:
        if message.role == "assistant":
            break
        said[message.role].append(message.content)
    request = _single_spaced(" ".join(said["user"]))
    request = request or next((message.content for message in episode.messages if message.role == "user"), "")
    system = "" if len(request) >= SELF_CONTAINED_REQUEST_CHARS else " ".join(said["system"])
    return "task-" + digest(request, _DIGITS_AND_SPACE.sub("", _single_spaced(system)))[:12]


class Tasks(Mapping[str, list[Episode]]):
    """Each task's episodes, fetched when asked for."""

    def __init__(self, default_tools: list[JsonObject], spool: Spool | None = None) -> None:
        self.spool, self._default_tools = spool or Spool(), default_tools
        self._records: dict[str, list[tuple[int, int]]] = {}  # each record's place and its number of calls
        self._named_openings: dict[str, str] = {}

    def add(self, episodes: list[Episode]) -> None:
        """File the episodes of one record under their task."""
        opening, named = _opening(episodes[0]), episodes[0].task_id
        if named:
            self._named_openings[opening] = named
        self._records.setdefault(named or opening, []).append((self.spool.put(episodes), count_calls(episodes)))

    def join_unnamed(self) -> None:
        """Records without an id go to the named task that opens as they do."""
        for opening, named in self._named_openings.items():
            if opening in self._records and opening != named:
                self._records[named] = sorted(self._records[named] + self._records.pop(opening))

    def calls(self, task: str) -> int:
        """How many calls a task has."""
        return sum(calls for _, calls in self._records[task])

    def episodes(self, task: str) -> Iterator[Episode]:
        """A task's episodes, one record at a time."""
        for place, _ in self._records[task]:
            for episode in self.spool.get(place):
                yield episode if episode.tools else replace(episode, tools=self._default_tools)

    def __getitem__(self, task: str) -> list[Episode]:
        return list(self.episodes(task))

    def __contains__(self, task: object) -> bool:
        return task in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)


@dataclass
class Traces:
    """All that was read, and an account of what was not."""

    tasks: Tasks
    found: Counter[str] = field(default_factory=Counter)
    """How many there are of each thing that `add` counts."""
    ignored_files: list[str] = field(default_factory=list)
    unread_characters: Counter[str] = field(default_factory=Counter)
    unread_records: Counter[str] = field(default_factory=Counter)
    """Both by the field that holds the text."""
    notes: list[str] = field(default_factory=list)
    written: dict[str, str] = field(default_factory=dict)
    """The prompts that the model wrote itself, by task."""

    def add(self, episodes: list[Episode]) -> None:
        """Count the episodes of one record, and file them under their task."""
        self.tasks.add(episodes)
        found = self.found
        for episode in episodes:
            calls = episode.calls
            found["calls"] += len(calls) or 1
            found["prompts"] += not calls and episode.is_prompt
            found["completions"] += len(calls)
            found["schemas"] += bool(episode.tools)
            found["system"] += episode.messages[0].role == "system"
            for index in calls:
                message = episode.messages[index]
                found["thoughts"] += bool(message.thoughts)
                found["reasoning"] += bool(message.reasoning.strip())
                found["native_calls"] += len(message.tool_calls)
                found["text_with_calls"] += bool(message.tool_calls and message.content)
                found["tool_calls"] += len(message.tool_calls) + message.text_calls

    @property
    def has_prompts(self) -> bool:
        """Whether the model has completions to write."""
        return bool(self.found["prompts"])

    def counts(self) -> dict[str, int]:
        """The totals that `inspect` and the manifest report."""
        return {"tasks": len(self.tasks)} | {name: self.found[name] for name in ("calls", "thoughts", "tool_calls")}
