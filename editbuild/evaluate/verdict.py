"""The verdicts of `probe` and `try`, as pure functions of their figures."""

from collections.abc import Mapping

from editbuild.results.decisions import Judgement
from editbuild.results.probe import SETTINGS, ProbeFigures, SettingFigures
from editbuild.results.trying import Arm, ArmAnswers, TryVerdict
from editbuild.scoring.verdict import is_worse_than_none, judge_decisions, judgement

FADES_BELOW = 0.8  # choices kept in a setting, as a share of those kept without it
PROMPT_FAILS_UP_TO = 0.5  # the prompted model's pass rate
MATCHES_FROM = 0.9  # an arm's passes, as a share of the prompted model's


def judge_probe(figures: ProbeFigures) -> Judgement:
    """Also takes a saved result. Harm comes first, since no gain makes up for it."""
    edit, instruction, harm = figures["edit"], figures["instruction"], figures["syntax"]["harm"]
    if harm:
        return judgement("harms the syntax", harm)
    if is_worse_than_none(edit["recovered"], edit["interval"], added_kl=-edit["recovered"] * instruction["kl"]):
        reason = f"the edit moves the model away from what the instruction does: recovered is {edit['recovered']:.2f}"
        return judgement("worse than none", reason)
    if not instruction["moves_model"]:
        return judgement("too little to carry", "the instruction does not move the model beyond rounding")
    judged = judge_decisions(figures["decisions"]["edit"])
    fading = [SETTINGS[name] for name, setting in figures["settings"].items() if fades(setting)]
    if fading and judged["verdict"] in ("works", "partial", "unproven"):
        judged["reason"] += f"; it fades {' and '.join(fading)}"
        judged["next_step"] += " If it must hold where it fades, add such conversations to the traces."
    return judged


def fades(setting: SettingFigures) -> bool:
    """Whether the edit keeps clearly fewer choices in a setting than in the same tasks without it."""
    there, before = setting["kept"]["share"], setting["kept_as_given"]["share"]
    return there is not None and before is not None and there < FADES_BELOW * before


def judge_answers(arms: Mapping[Arm, ArmAnswers]) -> tuple[TryVerdict | None, str, str]:
    """The verdict on a user's test, its reason and the next step. The prompt is judged before the edit."""
    if "passed" not in arms["prompted"]:
        return None, "", ""
    rows = len(arms["prompted"]["passed"])
    plain, prompted, edit = (sum(arms[arm]["passed"]) for arm in ("plain", "prompted", "edit"))

    if prompted <= PROMPT_FAILS_UP_TO * rows:
        reason = (
            f"with the instruction in its prompt the model passes only {prompted} of {rows}, "
            "and no edit can carry what the model does not do"
        )
        step = "Read the prompted answers. Then mend the check, reword the instruction or take a larger model."
        if cut_off := round(arms["prompted"]["cut_off_rate"] * rows):
            step += f" {cut_off} of those answers were cut off: raise --max-tokens."
        return "the prompt itself fails", reason, step
    reason = f"of {rows}, the edit passes {edit}, the prompt {prompted} and the plain model {plain}"
    if edit < MATCHES_FROM * prompted:
        return "falls short", reason, "Build on more prompts like the failed ones, and test on new rows."
    if plain >= MATCHES_FROM * prompted:
        return "the test shows nothing", reason, "Add rows that the model gets right only with the instruction."
    return "matches the prompt", reason, "Serve it, and check the server with `editbuild probe --server`."
