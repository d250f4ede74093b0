"""How a finished edit does on the tuning tasks, in a whole forward pass. It is what `build` ends with."""

from typing import TYPE_CHECKING

import numpy as np

from editbuild.capture.examples import Examples
from editbuild.capture.model import Model
from editbuild.methods.dose import DOSES_FILE, write_doses
from editbuild.methods.protocol import Solver
from editbuild.storage.files import json_bytes, write_bytes
from editbuild.storage.stages import Work, stage

if TYPE_CHECKING:
    from editbuild.scoring.judge import Batch

DECISIONS_FILE = "decisions.json"


@stage("tuning score", version=4)
def score_edit(work: Work, examples: Examples, model: Model, solver: Solver, dose: float) -> None:
    """Write DECISIONS_FILE, and a DOSES_FILE with this one dose."""
    import torch

    from editbuild.models.head import Head
    from editbuild.scoring.answers import count_decisions, read_answers
    from editbuild.scoring.judge import Score, as_tensors, batches, divergences, final_states
    from editbuild.scoring.teacher import Teacher

    runner, on = model.runner, examples.dataset.info.on
    head, teacher = Head(runner.weights, runner.weights.dtype), Teacher(runner, examples.teacher_states)
    edit, answers = as_tensors(solver.solve(dose).edit), []
    gap = left = leaked = 0.0
    with torch.no_grad():
        for batch in batches(examples.for_tuning()):
            plain, edited = final_states(runner, batch, [{}, edit])
            positions, has_next = _predicting(batch)
            taught = teacher.states(batch.examples, positions).to(plain.device)
            answers += read_answers(head, batch, taught, plain, edited)

            inside, outside = on.covers(batch.regions) & has_next, ~on.covers(batch.regions)
            from_teacher = divergences(head, taught[inside], [plain[inside], edited[inside]]).sum(1)
            gap, left = gap + from_teacher[0], left + from_teacher[1]
            leaked += divergences(head, plain[outside], [edited[outside]]).sum()

    write_doses(work.out / DOSES_FILE, {dose: Score.of(gap, left, leaked)})
    write_bytes(work.out / DECISIONS_FILE, json_bytes(count_decisions(answers, on)))


def _predicting(batch: "Batch") -> tuple[list[np.ndarray], np.ndarray]:
    """Each example's scored positions, and which have a next token. The one before stands in for a last one."""
    last = np.array([len(example.plain) - 1 for example in batch.examples])[batch.owners]
    positions = np.minimum(batch.positions, last - 1)
    return np.split(positions, np.flatnonzero(np.diff(batch.owners)) + 1), batch.positions < last
