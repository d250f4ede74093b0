"""The thresholds, and the verdict that they give. It is a pure function of figures that `probe` stores."""

import json

from editbuild.results.decisions import Decisions, Judgement, Share, Verdict

WORKS_FROM = 0.85  # share of answers carried
WORKS_LOW_END = 0.7  # that share's interval must lie above this
FAILS_BELOW = 0.3  # share of answers carried, and also of those whose opening is whole, which is fair to long ones
CHANGED_FROM = 0.4  # share of answers in which the instruction causes a decision
TEACHER_LIKE_FROM = 0.5  # share of the stored answers that are likelier with the instruction than without
FEWEST_TASKS = 5
CLEARLY_NEGATIVE = -0.5  # recovered; from here down no interval is needed
NOTICEABLE_KL = 1e-3  # per ON token

NEXT_STEPS: dict[Verdict, str] = {
    "works": "Confirm it on a test of your own, with `editbuild try --prompts`.",
    "partial": "Build with the default method on more, and more varied, prompts. "
    "`editbuild try --prompts` shows whether the misses matter to you.",
    "fails": "Keep the instruction in the prompt. Build with the default method on more prompts like the missed ones, "
    "or carry a shorter instruction.",
    "worse than none": 'Do not serve it. Build with the default method and write.dose = "auto".',
    "harms the syntax": "Do not serve it. Lower write.dose, or fit on traces with more tool calls.",
    "too little to carry": "See with `editbuild try` whether the model follows the instruction at all. If it does, "
    "build on prompts to which the instruction applies; if not, reword it or take a larger model.",
    "unproven": "Build on more prompts, or with a larger split.test.",
}
_CARRIED: dict[Verdict, tuple[str, str]] = {
    "works": ("nearly all of the instruction", "confirm it with `editbuild probe`"),
    "partial": ("only part of the instruction", "see the misses with `editbuild probe`"),
    "fails": ("little or none of the instruction", "keep it in the prompt, and see why with `editbuild probe`"),
    "too little to carry": ("next to nothing", "see with `editbuild try` whether the model follows it"),
    "unproven": ("an unknown share of the instruction", "run `editbuild probe`"),
}


def judgement(verdict: Verdict, reason: str) -> Judgement:
    """A verdict with its usual next step."""
    return Judgement(verdict=verdict, reason=reason, next_step=NEXT_STEPS[verdict])


def is_worse_than_none(recovered: float, interval: list[float] | None, added_kl: float) -> bool:
    """`added_kl` is how much further from the teacher the edit is than the plain model, per ON token."""
    if added_kl < NOTICEABLE_KL:
        return False
    return recovered <= CLEARLY_NEGATIVE or (interval is not None and interval[1] < 0)


def region_advice(edit: Decisions) -> str | None:
    """Names the setting that would reach choices outside the gate."""
    if not (regions := edit["better_region"]):
        return None
    setting = json.dumps(regions if len(regions) > 1 else regions[0])
    return f"the instruction changes choices outside the gate, which gate.region = {setting} would reach"


def judge_decisions(edit: Decisions, part: str = "held-out") -> Judgement:
    """Whether the edit makes the choices that the instruction causes. `part` names the tasks that were scored."""
    judged = _judge_share(edit, part)
    if judged["verdict"] != "works" and (advice := region_advice(edit)):
        judged["next_step"] = f"Build again: {advice}."
    return judged


def _judge_share(edit: Decisions, part: str) -> Judgement:
    changed, carried, opening = edit["changed"], edit["carried"], edit["opening"]
    # A rule may apply to few prompts. If the edit carries those, they were not noise.
    is_slight = (changed["share"] or 0) < CHANGED_FROM and (carried["share"] or 0) < WORKS_FROM
    if is_slight or carried["share"] is None or carried["interval"] is None:
        reason = f"the instruction causes a clear choice in only {_count(changed)} {part} answers"
        return judgement("too little to carry" if changed["total"] >= FEWEST_TASKS else "unproven", reason)

    reason = f"the edit makes the instruction's choices in {_count(carried)} {part} answers"
    low, high = carried["interval"]
    if carried["share"] >= WORKS_FROM and (edit["teacher_like"]["share"] or 0) < TEACHER_LIKE_FROM:
        reason += ", but they are not what the prompted model would write, so how it goes on from there is unknown"
        return judgement("unproven", reason) | {"next_step": "Let it write: `editbuild try --prompts`."}
    if carried["share"] >= WORKS_FROM and low >= WORKS_LOW_END:
        return judgement("works", reason)
    if carried["share"] >= WORKS_FROM or (carried["tasks"] < FEWEST_TASKS and high >= WORKS_LOW_END):
        return judgement("unproven", f"{reason}, but they come from too few tasks ({carried['tasks']}) to tell")

    fails = max(carried["share"], opening["share"] or 0) < FAILS_BELOW
    return judgement("fails" if fails else "partial", reason)


def closing_line(tuned: Decisions | None) -> str:
    """What `build` ends with, from the edit's figures on the tuning tasks, or None if none were scored.

    It never says "works": those tasks chose the edit, so only `probe` can.
    """
    if tuned is None:
        return "carries: not measured; run `editbuild probe` before you use this edit"
    judged = judge_decisions(tuned, "tuning")
    amount, advice = _CARRIED[judged["verdict"]]
    if judged["verdict"] != "works":
        advice = region_advice(tuned) or advice
    return f"carries {amount}: {judged['reason']}; {advice}"


def _count(share: Share) -> str:
    return f"{share['hits']:.0f} of {share['total']:.0f}"
