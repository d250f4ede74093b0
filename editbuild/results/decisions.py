"""How many of the choices that an instruction causes are also made without it. See `scoring/decisions.py`."""

from typing import Literal, TypedDict

Verdict = Literal["works", "partial", "fails", "worse than none", "harms the syntax", "too little to carry", "unproven"]
FAILING: tuple[Verdict, ...] = ("fails", "worse than none", "harms the syntax")
"""The verdicts on which `probe` exits 1."""


class Judgement(TypedDict):
    """A verdict, the figures behind it in words, and what to try next."""

    verdict: Verdict
    reason: str
    next_step: str


class Share(TypedDict):
    """`hits` of `total`, from `tasks` tasks. In `share` and its 95% interval every task has the same weight."""

    hits: float
    total: float
    tasks: int
    share: float | None
    interval: list[float] | None


class Decisions(TypedDict):
    """One arm's figures. The verdict reads `changed`, `carried`, `opening` and `teacher_like`."""

    changed: Share  # answers that hold a caused decision; the same for every arm
    carried: Share  # answers that no miss spoils, of those that the instruction changes or the arm spoils
    whole: Share  # answers without any miss
    opening: Share  # the same, up to each answer's fifth caused decision
    kept: Share  # caused decisions that the arm makes too
    kept_weighted: Share  # the same, each weighted by log(teacher / plain)
    better_region: list[str] | None  # a `gate.region` that would reach the misses, if many lie outside the gate
    teacher_like: Share  # changed answers that are likelier with the instruction than without; the same for every arm
