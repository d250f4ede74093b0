"""The probe's figures as sentences and tables."""

from editbuild.report.tables import Block, Grid, grid, within
from editbuild.results.decisions import Share
from editbuild.results.probe import SETTINGS, ProbeFigures, SettingFigures, Shifts, SyntaxCheck
from editbuild.results.trying import ADAPTERS


def percent(share: Share) -> str:
    """With its interval."""
    return within(share["share"], share["interval"], ".0%")


def decisions(result: ProbeFigures) -> list[Block]:
    """What the verdict rests on."""
    arms = result["decisions"]
    changed = arms["edit"]["changed"]
    rows = []
    for arm in ("plain", "edit", "control"):
        rows.append([arm, percent(arms[arm]["carried"]), percent(arms[arm]["whole"]), percent(arms[arm]["kept"])])
    return [
        f"The instruction causes a clear choice in {changed['hits']:.0f} of {changed['total']:.0f} held-out answers, "
        f"and takes {result['tokens_saved']} prompt tokens. A whole answer misses none of those choices; "
        "a carried one may miss some where the wording is free.",
        grid(["arm", "answers carried", "answers whole", "choices kept"], rows),
        _settings(result["settings"]),
        _syntax(result["syntax"]),
    ]


def _settings(settings: dict[str, SettingFigures]) -> Block:
    if not settings:
        return "Other settings were not checked: only the default method stores them, and only for short opening calls."
    rows = []
    for name, own in settings.items():
        rows.append([SETTINGS[name], own["tokens"], percent(own["kept"]), percent(own["kept_as_given"])])
    return grid(["the edit", "prompt tokens", "choices kept, by weight", "in the same tasks as given"], rows)


def _syntax(check: SyntaxCheck) -> str:
    if not check["ran"]:
        return "The syntax check did not run: the test tasks hold no syntax or tool token that the model is sure of."
    found = []
    if check["tokens"]:
        found.append(f"the edit flips {check['flips']} of {check['tokens']} tokens that the model is sure of")
    if check["markers"]:
        found.append(f"the probability of {', '.join(check['markers'])} was checked")
    if check["call_tokens"]:
        return f"Syntax: {'; '.join(found)}. {check['call_tokens']} of those tokens lie in tool calls."
    return f"Syntax: {'; '.join(found)}. The check of tool calls did not run: it had no token to score."


def shifts(result: Shifts) -> list[Block]:
    """How the instruction and the adapters move the model's distribution."""
    instruction, gate = result["instruction"], result["gate"]
    recovered = []
    for arm in ADAPTERS:
        recovered.append([arm, within(result[arm]["recovered"], result[arm]["interval"]), result[arm]["cosine"]])
    blocks: list[Block] = [
        f"The instruction {'moves' if instruction['moves_model'] else 'does not move'} the model beyond rounding: "
        f"KL {within(instruction['kl'], instruction['kl_interval'], '.3g')} per ON token, "
        f"against a {result['dtype']} floor of {instruction['floor']:.1g}. "
        f"{result['tasks']} test tasks, {result['on_positions']} ON positions, 95% intervals over tasks.",
        grid(["arm", "recovered", "cosine with the teacher's shift"], recovered),
        _regions(result),
    ]
    if result["protocol"]:
        blocks.append(_protocol(result))
    calls = f", {gate['ratio_to_calls']:,.0f}x against tool calls" if "ratio_to_calls" in gate else ""
    return [*blocks, f"Gate, median layer: AUC {gate['auc']:.3f}, ON/OFF activation {gate['ratio']:,.0f}x{calls}."]


def _regions(result: Shifts) -> Grid:
    rows = []
    for region in result["edit"]["regions"]:
        for arm in ADAPTERS:
            own = result[arm]["regions"][region]
            kl = within(own["kl"], own["kl_interval"], ".2g")
            rows.append([region, arm, own["positions"], kl, f"{own['floor']:.1g}", own["flips"]])
    return grid(["region", "arm", "positions", "KL from plain", "floor", "top-1 flips"], rows)


def _protocol(result: Shifts) -> Grid:
    rows = []
    for marker, own in result["protocol"].items():
        rows.append([marker, own["count"], own["plain"], own["prompted"], own["edit"], own["control"]])
    return grid(["probability of", "count", "plain", "prompted", "edit", "control"], rows)


def gates(result: Shifts) -> Grid:
    """One row a layer."""
    rows = [[own["layer"], f"{own['auc']:.3f}", own["ratio"], own["ratio_to_calls"]] for own in result["layers"]]
    return grid(["layer", "gate AUC", "ON/OFF", "ON/tool calls"], rows)
