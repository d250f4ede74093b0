"""The rule that turns scores into a proposal."""

import math
import statistics
from typing import Any

Row = dict[str, Any]
"""Has `trial`, `target_accuracy`, `deficit` and `worst_deficit`."""


def band(scores: list[float]) -> float | None:
    """The smallest difference between two trials' means that the replicates resolve."""
    return 2 * statistics.stdev(scores) * math.sqrt(2 / len(scores)) if len(scores) > 1 else None


def _dominates(one: Row, other: Row) -> bool:
    ours, theirs = ((row["target_accuracy"], row["deficit"]) for row in (one, other))
    return ours != theirs and ours[0] <= theirs[0] and ours[1] <= theirs[1]


def select(rows: list[Row], gate: float, accuracy_band: float | None) -> dict[str, Any]:
    rows = [
        row
        | {
            "feasible": row["worst_deficit"] <= gate,
            "margin": round(gate - row["worst_deficit"], 3),
            "front": not any(_dominates(other, row) for other in rows),
        }
        for row in rows
    ]
    feasible = sorted(
        (row for row in rows if row["feasible"]), key=lambda row: (row["target_accuracy"], row["worst_deficit"])
    )
    close = [
        r["trial"]
        for r in feasible[1:]
        if round(r["target_accuracy"] - feasible[0]["target_accuracy"], 3) <= (accuracy_band or 0)
    ]
    return {
        "trials": rows,
        "feasible": len(feasible),
        "front": [row["trial"] for row in rows if row["front"]],
        "proposal": feasible[0]["trial"] if feasible else None,
        "within_one_band": close,
    }
