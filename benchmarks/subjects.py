"""An instruction on a model, with a test in free generation. Each build and each score is kept, so runs resume."""

import gc
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import common

# isort: split
from editbuild.builds.manifest import read_manifest
from editbuild.evaluate.arms import load_arms
from editbuild.evaluate.grading import rate_answers
from editbuild.models.generation import Sampling, write
from editbuild.models.runner import Runner
from editbuild.recipe.keys import Recipe
from editbuild.storage.files import digest
from editbuild.traces.chat import with_instruction
from editbuild.traces.dataset import chat_for
from editbuild.traces.prompt_sets import read_prompts


@dataclass(frozen=True)
class Test:
    """Rows as `try` takes them. `check` marks those without an `expect`."""

    rows: list[Any]
    answer_tokens: int
    check: Callable[[str], object] | None = None
    name: str = "test"


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    if not path.exists():
        figures = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(figures))
    return json.loads(path.read_text())


@dataclass(frozen=True)
class Subject:
    name: str
    keys: dict[str, Any]
    test: Test

    @property
    def folder(self) -> Path:
        """Its builds share a cache here."""
        return common.WORK / "subjects" / self.name

    def build(self, **changes: Any) -> Path:
        """With some keys changed, as in `write__dose=0.5`. It runs as a whole process, and is timed."""
        out = self.folder / ("-".join(f"{key}={value}" for key, value in changes.items()) or "default")
        keys = self.keys | {key.replace("__", "."): value for key, value in changes.items()}
        recipe = common.write_recipe(self.name, keys)
        kept(_beside(out, "cost"), lambda: _timed_build(recipe, out))
        return out

    def cost(self, **changes: Any) -> dict[str, float]:
        """Only the first build pays for what the builds share."""
        return json.loads(_beside(self.build(**changes), "cost").read_text())

    def marks(self, build: Path, arm: str, test: Test | None = None) -> dict[str, Any]:
        """Greedy answers of one arm through PEFT, marked as `try` marks them."""
        test = test or self.test
        owner = build if arm in ("edit", "control") else self.folder / "model"
        return kept(_beside(owner, f"{arm}-{test.name}"), lambda: self._generate(build, arm, test))

    def score(self, build: Path, arm: str, test: Test | None = None) -> float:
        """The share of answers that pass, and do not loop."""
        return self.marks(build, arm, test)["clean_pass_rate"]

    def _generate(self, build: Path, arm: str, test: Test) -> dict[str, Any]:
        manifest, recipe = read_manifest(build), Recipe.load(common.write_recipe(self.name, self.keys))
        with load_arms(build, manifest, None, None, "auto") as arms, arms.using(arm):
            chat, prompts = chat_for(recipe, arms.tokenizer, manifest.thinking), []
            rows = read_prompts(test.rows, recipe.markers)
            for row in rows:
                told = with_instruction(row.messages, recipe.instruction, recipe.placement)
                prompts.append(chat.render(told if arm == "prompted" else row.messages, row.tools))
            written = write(Runner(arms.weights), chat, prompts, Sampling(test.answer_tokens))
        texts = [answer.text for answer in written]
        return dict(rate_answers(chat, prompts, texts, test.check, [row.expect for row in rows]))


def _timed_build(recipe: Path, out: Path) -> dict[str, Any]:
    gc.collect()  # a model that was scored must not stay in memory beside the build's own
    return common.command("build", recipe, "--out", out)


def _beside(build: Path, name: str) -> Path:
    return build.with_name(f"{build.name}.{name}.json")


def as_traces(records: list[Any]) -> list[str]:
    return [str(common.write_jsonl(f"traces-{digest(records)[:12]}.jsonl", records))]
