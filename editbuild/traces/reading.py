"""A recipe's trace files to episodes by task, with an account of all that was not read."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from editbuild.errors import InputError
from editbuild.recipe.keys import Markers, Recipe
from editbuild.storage.reading import read_json
from editbuild.traces.batches import Batches
from editbuild.traces.fields import tool_schemas
from editbuild.traces.messages import Episode, JsonObject
from editbuild.traces.parsing import BatchHalf, Parsed, UnknownFormat, parse_file, parse_record
from editbuild.traces.sources import trace_files
from editbuild.traces.store import Spool, Tasks, Traces

__all__ = ["Traces", "read_file", "read_traces"]

_MOST_FIELDS, _FIELDS_IN_NOTE = 200, 12
_IDS_SHOW_WITHIN_RECORDS = 20


class _Reader:
    """Fills a `Traces`, one file at a time."""

    def __init__(self, traces: Traces, markers: Markers) -> None:
        self.traces, self.markers = traces, markers
        self._batches, self._mended = Batches(), 0

    def _add(self, parsed: Parsed) -> None:
        traces = self.traces
        if parsed.episodes:
            traces.add(parsed.episodes)
        self._mended += parsed.mended
        for name, characters in parsed.unread.items():
            has_room = name in traces.unread_records or len(traces.unread_records) < _MOST_FIELDS
            traces.unread_characters[name if has_room else "other fields"] += characters
            traces.unread_records[name if has_room else "other fields"] += 1

    def read(self, path: Path, contents: Iterator[Parsed | BatchHalf]) -> None:
        """Take in all that one file holds."""
        for content in contents:
            if isinstance(content, BatchHalf):
                self._batches.add(content, path.parent)
            else:
                self._add(content)

    def finish(self) -> None:
        """Join what belongs together across files, and write the notes."""
        for record in self._batches.joined():
            for parsed in parse_record(record, self.markers):
                self._add(parsed)
        traces = self.traces
        traces.tasks.join_unnamed()
        if unmatched := self._batches.unmatched_responses:
            traces.notes.append(f"{unmatched} batch responses were not read: their input file is not among the traces")
        if self._mended:
            traces.notes.append(f"{self._mended} records hold a character that was cut in half; it is read as U+FFFD")
        if ignored := traces.ignored_files:
            traces.notes.append(f"{len(ignored)} files are not traces and were not read, such as {ignored[0]}")
        if traces.unread_records:
            traces.notes.append(_unread_note(traces))


def _unread_note(traces: Traces) -> str:
    fields = []
    for name, characters in traces.unread_characters.most_common(_FIELDS_IN_NOTE):
        fields.append(f"{name} ({characters:,} characters in {traces.unread_records[name]:,} records)")
    if more := len(traces.unread_records) - len(fields):
        fields.append(f"and {more} smaller fields, which `inspect --json` lists")
    return f"text in these fields was not read: {', '.join(fields)}"


def _is_doubtful(content: Parsed | BatchHalf) -> bool:
    return isinstance(content, Parsed) and content.doubtful


def _lists_ids(path: Path, markers: Markers) -> bool:
    for content in islice(parse_file(path, markers), _IDS_SHOW_WITHIN_RECORDS):
        for episode in content.episodes if isinstance(content, Parsed) else []:
            text = episode.messages[-1].content
            if not text.isascii() or " " in text:
                return False
    return True


def _recipe_tools(recipe: Recipe) -> list[JsonObject]:
    try:
        return tool_schemas(read_json(recipe.path(recipe.tools))) if recipe.tools else []
    except ValueError as error:
        raise InputError(f"{recipe.tools}: {error}") from error


def read_traces(recipe: Recipe, spool: Spool | None = None) -> Traces:
    """Read every file once. Only counts and an index stay in memory."""
    sources = trace_files(recipe)
    traces = Traces(Tasks(_recipe_tools(recipe), spool), ignored_files=[file.name for file in sources.ignored])
    reader = _Reader(traces, recipe.markers)
    doubtful: list[tuple[Path, int]] = []
    entries_with_logs = set()
    for path, entry in sources.files.items():
        contents = parse_file(path, recipe.markers)
        try:
            head = list(islice(contents, 1))
        except UnknownFormat:
            if entry is None or len(sources.files) == 1:
                raise
            traces.ignored_files.append(path.name)
            continue
        if entry is not None and any(map(_is_doubtful, head)):
            doubtful.append((path, entry))
        else:
            entries_with_logs.add(entry)
            reader.read(path, chain(head, contents))
    for path, entry in doubtful:
        if entry in entries_with_logs or (len(sources.files) > 1 and _lists_ids(path, recipe.markers)):
            traces.ignored_files.append(path.name)
        else:
            reader.read(path, parse_file(path, recipe.markers))
    reader.finish()
    if recipe.traces and not traces.tasks:
        raise InputError(f"traces: no file holds messages or prompts in a known log format ({'; '.join(traces.notes)})")
    return traces


def read_file(path: Path, markers: Markers) -> Iterator[list[Episode]]:
    """The episodes of each record of one file, in order. A batch file gives its requests."""
    for content in parse_file(path, markers):
        for parsed in parse_record(content.record, markers) if isinstance(content, BatchHalf) else [content]:
            if parsed.episodes:
                yield parsed.episodes
