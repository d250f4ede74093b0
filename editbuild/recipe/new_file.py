"""A commented recipe to start from, generated from the recipe's own fields."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from editbuild.errors import InputError
from editbuild.recipe.keys import Recipe
from editbuild.recipe.settings import validated

_EXAMPLES: dict[str, object] = {
    "revision": "main",
    "traces": ["prompts.txt"],
    "chat_template": "builtin:chatml",
    "tools": "tools.json",
    "layers": [10, 11, 12],
    "split.fit": 32,
    "gate.region": "thought",
}
_SHOWN = (
    "placement",
    "split.exclude",
    "split.calls_per_task",
    "capture.max_tokens",
    "capture.completion_tokens",
    "write.method",
    "write.dose",
)


def keys(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of a recipe."""
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def toml_value(value: object) -> str:
    """Text, a number or a list of them, as TOML."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def init(
    path: str | Path, model: str, instruction: str, traces: Sequence[str | Path] = (), chat_template: str | None = None
) -> Path:
    """Write a new recipe. Paths are given from the working folder and stored relative to the recipe."""
    path = Path(path)

    def moved(written: str | Path) -> str:
        if Path(written).is_absolute():
            return str(written)
        return Path(os.path.relpath(Path(written).resolve(), path.absolute().parent.resolve())).as_posix()

    given: dict[str, object] = {
        "model": moved(model) if Path(model).exists() else model,
        "instruction": instruction,
    }
    if traces:
        given["traces"] = [moved(trace) for trace in traces]
    if chat_template:
        given["chat_template"] = chat_template if chat_template.startswith("builtin:") else moved(chat_template)
    validated(Recipe, given, path)
    fields = dict(keys(Recipe))
    lines = ["# Paths are relative to this file. Check it with `editbuild inspect`, then run `editbuild build`."]
    for key, value in given.items():
        lines += ["", f"# {fields[key].description}", f"{key} = {toml_value(value)}"]
    for key, field in fields.items():
        if key not in given and (key in _SHOWN or key in _EXAMPLES):
            lines += ["", f"# {field.description}", f"# {key} = {toml_value(_EXAMPLES.get(key, field.default))}"]
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "\n".join([*lines, ""]).encode()
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError as error:
        raise InputError(f"{path} exists, so it is left alone; name another file") from error
    return path
