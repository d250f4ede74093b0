"""The build recipe: the one place that knows keys and defaults."""

import re
from pathlib import Path, PurePath
from typing import Annotated, Literal

from pydantic import Field, field_validator

from editbuild.recipe.methods import METHODS, MethodEntry
from editbuild.recipe.plan import Plan
from editbuild.recipe.settings import Precision, RecipeFile, Table, Text

TEMPLATES = Path(__file__).parent.parent / "templates"
WITHHELD = "(private)"
_HUB_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$")
EDIT_PATTERN = (
    r"^(edit|write|create|insert|apply_patch|str_replace(?!_\w*(editor|tool)))"
    r"|\"command\": \"(create|str_replace|insert)\""
    r"|\bsed -i|\bgit apply|\bpatch -p|\b(cat|echo|printf)\b[^\n\\|;&]{0,200}(?<![0-9])> ?(?!/dev/)[\w./]"
)


RegionName = Literal["thought", "reply", "call"]
RegionNames = RegionName | Annotated[list[RegionName], Field(min_length=1)]


def as_list(names: RegionNames) -> list[RegionName]:
    """One region's name, or several, as a list without repeats."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


class Markers(Table):
    """The text that a chat template puts around thoughts and tool calls."""

    thought_open: Text | None = Field(default=None, description="Opens a thought.")
    thought_close: Text | None = Field(default=None, description="Closes a thought.")
    call_open: Text | None = Field(default=None, description="Opens a tool call.")
    call_close: Text | None = Field(default=None, description="Closes a tool call.")
    string_delimiter: Text | None = Field(default=None, description="Stands on both sides of a string argument.")
    end_turn: Text | None = Field(default=None, description="Ends the model's turn.")


class Split(Table):
    """Which tasks and calls are used."""

    fit: int | None = Field(default=None, ge=2, description="Tasks to fit on. Default: what is left, up to a limit.")
    tune: int | None = Field(
        default=None,
        ge=0,
        description="Tasks that stop descent or choose the dose. Default: a fifth, up to a limit.",
    )
    test: int | None = Field(
        default=None, ge=0, description="Tasks that only `probe` scores. Default: a fifth, up to a limit."
    )
    exclude: list[Text | int] | Text = Field(
        default=[], description="Task ids to keep out, or a file with one id a line."
    )
    calls_per_task: int = Field(
        default=16, ge=1, description="Calls taken from a task, in turn from before and after its first file edit."
    )
    vary: bool = Field(
        default=True, description="Refinement also fits after long text, in later turns and under other system prompts."
    )
    edit_pattern: Text = Field(
        default=EDIT_PATTERN, description="Regex for a tool call (`name {arguments}`) that edits a file."
    )

    @field_validator("edit_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regex: {error}") from error
        return pattern


class Capture(Table):
    """How the model is run."""

    max_tokens: int = Field(
        default=32768, ge=8, description="Longer calls, and calls past the model's context, are left out and counted."
    )
    completion_tokens: int = Field(
        default=64, ge=1, le=32768, description="Limit on a written completion. `refine` lets a few run longer."
    )
    dtype: Precision = Field(
        default="auto", description="`auto` is bfloat16 if checkpoint and hardware both have it, else float32."
    )
    memory_gb: float | None = Field(
        default=None, gt=0, description="Larger weights are held one layer at a time. Default: 60% of free memory."
    )


class Gate(Table):
    """Where the edit fires."""

    region: RegionNames | None = Field(
        default=None,
        description="Where the edit fires: `thought`, `reply`, `call` or a list. Default: thoughts if there are any.",
    )
    tokens: int = Field(
        default=2048, ge=32, le=16384, description="Tokens stored for the reference gates, half ON and half OFF."
    )
    target: float | None = Field(
        default=None,
        ge=0.1,
        le=1000,
        description="`T`, the gate's mean input on ON tokens. Default: 24 for `refine`; else 3 with GELU, 8 with SiLU.",
    )


class Write(Table):
    """What the edit writes."""

    method: str = Field(
        default="refine", description=f"How the vectors are found: {', '.join(f'`{name}`' for name in METHODS)}."
    )
    dose: Literal["auto"] | Annotated[float, Field(gt=0, le=1e4)] = Field(
        default="auto", description="Strength of the write. `auto` chooses it on the tuning tasks."
    )
    gamma: float = Field(
        default=0.9, ge=0, le=1, description="Reference method: share of a shift that reaches the next layer."
    )
    eta_max: float = Field(
        default=0.65, gt=0, lt=1, description="Cap on a write's size before a post-MLP norm, at any dose."
    )
    epochs: int | None = Field(
        default=None, ge=1, le=1000, description="Refinement: the most passes over the fit tasks. Default: as needed."
    )
    control_seed: int = Field(default=20260901, ge=0, description="Seeds the control's random direction.")

    @field_validator("method")
    @classmethod
    def _is_in_the_table(cls, method: str) -> str:
        if method not in METHODS:
            raise ValueError(f"must be one of {', '.join(METHODS)}")
        return method

    @property
    def entry(self) -> MethodEntry:
        """The method's line in the table."""
        return METHODS[self.method]

    @property
    def needs_tuning_tasks(self) -> bool:
        """Whether the dose or the method is chosen on them."""
        return self.dose == "auto" or self.entry.needs_tuning_tasks


class Recipe(RecipeFile):
    """What to build. `Recipe.load` reads one from a TOML file."""

    instruction: Text = Field(description="The text whose effect the edit should carry.")
    traces: list[Text] = Field(
        default=[], description="Files, folders or globs: logs or prompts. Default: the model writes prompts itself."
    )
    placement: Literal["first-user", "last-user", "system"] = Field(
        default="first-user",
        description="The message to which the instruction is appended: `first-user`, `last-user` or `system`.",
    )
    tools: Text | None = Field(default=None, description="A JSON file of tool schemas, for logs that hold none.")
    chat_template: Text | None = Field(
        default=None,
        description="A Jinja file that overrides the model's template; `builtin:chatml` ships with editbuild.",
    )
    layers: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = Field(
        default=None,
        description="Layers to edit, from 0. Default: all; for `refine`, the upper three quarters.",
    )
    statistics: Text | None = Field(
        default=None, description="A pinned capture. `capture` writes it and `build` reads it."
    )
    checksums: Text | None = Field(
        default=None, description="Pinned hashes. `build --pin` writes, `verify --sha` checks."
    )
    base_model: Text | None = Field(
        default=None, description="The model's name in the adapters' configs and cards. Default: as `model` gives it."
    )
    markers: Markers = Field(default_factory=Markers)
    split: Split = Field(default_factory=Split)
    capture: Capture = Field(default_factory=Capture)
    gate: Gate = Field(default_factory=Gate)
    write: Write = Field(default_factory=Write)
    compare: Plan = Field(default_factory=Plan)

    @field_validator("traces", mode="before")
    @classmethod
    def _one_path_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @property
    def template_path(self) -> Path | None:
        """The file of `chat_template`."""
        if self.chat_template and self.chat_template.startswith("builtin:"):
            return TEMPLATES / f"{self.chat_template.removeprefix('builtin:')}.jinja"
        return self.path(self.chat_template) if self.chat_template else None

    @property
    def base_model_name(self) -> str:
        """The name by which an adapter finds its model. It is never an absolute path, unless `base_model` is one."""
        if self.base_model:
            return self.base_model
        snapshot = _HUB_SNAPSHOT.search(Path(self.model_location).as_posix())
        if snapshot:
            return f"{snapshot[1]}/{snapshot[2]}"
        if self.model.startswith("~") or PurePath(self.model).is_absolute():
            return self.model_label
        return PurePath(self.model).as_posix()

    def shareable(self) -> "Recipe":
        """The recipe without the names of traces and tasks, and with other paths cut down to their last part."""
        data = self.model_dump()
        data.update(model=self.model_label, traces=[WITHHELD] if self.traces else [])
        if self.split.exclude:
            data["split"]["exclude"] = WITHHELD
        for key in ("tools", "statistics"):
            data[key] = data[key] and WITHHELD
        for key in ("chat_template", "checksums"):
            data[key] = data[key] and PurePath(data[key]).name
        return Recipe(**data)
