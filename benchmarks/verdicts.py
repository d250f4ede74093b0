"""Does `probe` tell the truth? Good and bad builds, each beside its score in free generation.

`python -m benchmarks.verdicts [SUBJECT ...]`. The thresholds were set on the subjects in SET_ON.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import catalogue, common
from benchmarks.subjects import Subject, Test, kept

# isort: split
import editbuild

DEFAULT: dict[str, Any] = {}
FEW_PROMPTS = {"split__fit": 96, "split__tune": 16, "split__test": 32}
REFERENCE, CLOSED_LOOP = {"write__method": "reference"}, {"write__method": "closed-loop"}


def dose(size: float) -> dict[str, Any]:
    return {"write__dose": size}


def nonsense() -> Subject:
    """There is nothing to score."""
    return replace(catalogue.chat("nonsense", "zxqv blorp", None), test=Test([], 0))


BUILDS: dict[str, tuple[Callable[[], Subject], list[dict[str, Any]]]] = {
    "json": (partial(catalogue.style, "json"), [DEFAULT, dose(1.5), dose(0.6), REFERENCE]),
    "poem": (partial(catalogue.style, "poem"), [DEFAULT]),
    "nonsense": (nonsense, [{"split__fit": 16, "split__tune": 6}]),
    "work": (partial(catalogue.task, "work"), [FEW_PROMPTS, FEW_PROMPTS | dose(0.7)]),
    "facts": (partial(catalogue.task, "facts", with_traces=False), [DEFAULT]),
    "letter": (partial(catalogue.style, "letter"), [DEFAULT, dose(1.5), dose(0.5), dose(4), CLOSED_LOOP]),
    "python": (partial(catalogue.style, "python"), [DEFAULT]),
    "french": (partial(catalogue.style, "french"), [DEFAULT, dose(0.6)]),
    "agent": (catalogue.real_agent, [DEFAULT, dose(0.7), dose(0.4), REFERENCE, CLOSED_LOOP]),
}
SET_ON = ("agent", "json", "nonsense")


def case(subject: Subject, changes: dict[str, Any]) -> dict[str, Any]:
    build = subject.build(**changes)
    probed = kept(build.with_name(f"{build.name}.probe.json"), lambda: editbuild.probe(build, dtype="auto"))
    figures = {arm: subject.score(build, arm) for arm in ("prompted", "edit") if subject.test.rows}
    figures["carried"] = probed["decisions"]["edit"]["carried"]["share"]
    return figures | {"recovered": probed["edit"]["recovered"], "verdict": probed["verdict"], "build": build.name}


if __name__ == "__main__":
    for name in sys.argv[1:] or BUILDS:
        make, builds = BUILDS[name]
        for changes in builds:
            common.report(f"verdict {name}", case(make(), changes) | {"held_out": name not in SET_ON})
