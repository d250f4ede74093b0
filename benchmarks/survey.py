"""The survey's batched trials against one hooked forward pass per trial and group."""

import time

from benchmarks import common

# isort: split
import torch
from transformers import AutoModelForCausalLM

import editbuild
from editbuild.models.hub import locate
from editbuild.survey.plan import SurveyRecipe, read_lines, trials
from editbuild.survey.run import Subject

EVERY = 4  # the hooked side is slow, so both sides run every fourth trial


@torch.no_grad()
def main() -> None:
    recipe = SurveyRecipe.load(common.ROOT / "recipes/survey.toml")
    subject, chosen = Subject(recipe, locate(recipe.model), read_lines(recipe), 1), trials(recipe.grid)[::EVERY]
    [sites], started = subject.replicates, time.perf_counter()
    scorer = subject.scorer("survey")
    for start in range(0, len(chosen), scorer.trials_at_once):
        scorer.score(chosen[start : start + scorer.trials_at_once], sites)
    batched = time.perf_counter() - started

    model, lines = AutoModelForCausalLM.from_pretrained(recipe.model, dtype=torch.float32), scorer.lines
    axes, centres = ({number: getattr(site, name) for number, site in sites.items()} for name in ("axis", "centre"))
    started = time.perf_counter()
    for group in {line.group for line in lines.lines}:
        members = [i for i, line in enumerate(lines.lines) if line.group == group]
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[i]) for i in members], batch_first=True)
            for rows in (lines.inputs, lines.masks)
        )
        for trial in chosen:
            with editbuild.suppress(
                model,
                trial.operator,
                axes,
                centres,
                (lambda _, mask=mask: mask) if trial.positions == "masked" else None,
            ):
                states = model.model(input_ids=ids, use_cache=False).last_hidden_state
            model.lm_head(states[range(len(members)), [len(lines.inputs[i]) - 1 for i in members]]).log_softmax(-1)
    hooked = time.perf_counter() - started
    common.report(
        "survey",
        {
            "trials": len(chosen),
            "batched": round(batched, 1),
            "hooked": round(hooked, 1),
            "ratio": round(hooked / batched, 1),
        },
    )


if __name__ == "__main__":
    main()
