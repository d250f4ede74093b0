"""Every arm on the same model, data and held-out tasks. `python -m benchmarks.quality [CASE ...] [--arms A,B]`."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import common

# isort: split
import numpy as np
import torch
from peft import PeftModel

import editbuild
from benchmarks.catalogue import CHAT_ANSWER_TOKENS, CHAT_SPLIT, chat_prompts
from benchmarks.instructions import CHAT
from benchmarks.rivals import SteeringVector, train_lora
from benchmarks.subjects import kept
from editbuild.capture.job import Job
from editbuild.capture.model import Loaded
from editbuild.evaluate.arms import Arms
from editbuild.evaluate.grading import rate_answers
from editbuild.models.generation import Sampling, write
from editbuild.models.head import Head
from editbuild.models.runner import Runner
from editbuild.models.weights import Weights
from editbuild.recipe.methods import METHODS
from editbuild.scoring.intervals import ratio_interval
from editbuild.scoring.judge import Batch, Goal, divergences, final_states
from editbuild.storage.cache import CACHE_FOLDER, Cache
from editbuild.traces.chat import Chat, with_instruction
from editbuild.traces.examples import Region
from editbuild.traces.reading import read_traces
from examples import trained_gemma
from examples.episodes import episodes

ARMS = [*METHODS, "control", "steering", "lora"]
LORA_RATES = [0.004, 0.002]
LARGER_SPLIT = {"fit": 24, "tune": 6, "test": 12}


@torch.no_grad()
def held_out_scores(job: Job, arms: Arms, steering: SteeringVector | None) -> dict[str, dict[str, Any]]:
    dataset, runner, head = job.examples.dataset, Runner(arms.weights), Head(arms.weights)
    batch = Batch(dataset.part("test"))
    with arms.using("plain"):
        goal = Goal(runner, batch, dataset.info.on)
        states = {"no edit": final_states(runner, batch, [{}])[0]}
        if steering:
            states["steering"] = steering.states(runner, goal, steering.layer, steering.strength)
    for name in arms.peft.peft_config:
        with arms.using(name):
            [states[name]] = final_states(runner, batch, [{}])
    left = dict(zip(states, divergences(head, goal.states.get(), list(states.values()))))
    tasks = np.unique([s.task for s in batch.examples], return_inverse=True)[1][batch.owners]
    gap, calls = np.bincount(tasks, left["no edit"] * goal.on), batch.regions == Region.CALL
    return {
        name: dict(zip(("recovered", "interval"), ratio_interval(gap - np.bincount(tasks, kl * goal.on), gap)))
        | ({"tool_kl": kl[calls].mean()} if calls.any() else {})
        for name, kl in left.items()
    }


def checker_rates(job: Job, arms: Arms, steering: SteeringVector | None, check: Callable) -> dict[str, Any]:
    recipe, tasks, runner = job.recipe, read_traces(job.recipe).tasks, Runner(arms.weights)
    chat, rates = Chat(job.model.checkpoint.tokenizer, None, recipe.markers, False), {}
    histories = [tasks[task][0].messages for task in job.examples.dataset.info.split.test]
    for name in ["no edit", "prompt", *arms.peft.peft_config] + ["steering"] * bool(steering):
        prompts = [
            chat.render(with_instruction(h, recipe.instruction, recipe.placement) if name == "prompt" else h)
            for h in histories
        ]
        with arms.using(name):
            if name == "steering":
                texts = steering.generate(runner, chat, prompts, CHAT_ANSWER_TOKENS)
            else:
                texts = [written.text for written in write(runner, chat, prompts, Sampling(CHAT_ANSWER_TOKENS))]
        rated = rate_answers(chat, prompts, texts, check)
        rates[name] = {"pass": rated["clean_pass_rate"], "repetition": rated["repetition_rate"]}
    return rates


def run_case(name: str, keys: dict[str, Any], check: Any = None, rates: list[float] = LORA_RATES) -> None:
    folder, adapters, costs, steering = common.WORK / "quality", {}, {}, None
    for method in METHODS.keys() & ARMS:
        began = time.process_time()
        recipe = editbuild.Recipe(**keys, write={"method": method})
        adapters[method] = editbuild.build(recipe, folder / f"{name}-{method}").path / "edit"
        spent = partial(dict, cpu_seconds=time.process_time() - began)
        costs[method] = kept(folder / f"{name}-{method}.cost.json", spent)  # a second run finds the build cached
    # The reference method's examples hold the plain model's completions too, and every arm is scored on both.
    recipe = editbuild.Recipe(**keys, write={"method": "reference"})
    if not {"steering", "lora"} & set(ARMS):  # only the test tasks are needed, and they do not depend on the rest
        recipe = editbuild.Recipe.of(recipe, {"split.fit": 2, "split.tune": 1})
    job = Job(recipe, Cache(folder / CACHE_FOLDER), Loaded())
    if "control" in ARMS:
        adapters["control"] = folder / f"{name}-refine/control"
    if "steering" in ARMS:
        steering = SteeringVector(job)
        costs["steering"] = {"layer": steering.layer, "strength": steering.strength}
    if "lora" in ARMS:
        adapters["lora"] = folder / f"{name}-lora"
        costs["lora"] = train_lora(job, rates, 3 if check else 1, adapters["lora"])

    # An agent's KL is small enough for bfloat16 rounding to blur it; a chat instruction's is not.
    weights, (first, *others) = Weights(job.model.checkpoint, "auto" if check else "float32"), adapters
    peft = PeftModel.from_pretrained(weights.model, adapters[first], adapter_name=first)
    for arm in others:
        peft.load_adapter(adapters[arm], adapter_name=arm)
    figures = held_out_scores(job, Arms(weights, peft), steering)
    for arm, rated in checker_rates(job, Arms(weights, peft), steering, check).items() if check else ():
        figures.setdefault(arm, {}).update(rated)
    common.report(f"quality {name}", {"arms": figures, "costs": costs})


def chat(instruction: str, model: str = common.SMALL) -> None:
    traces = common.write_jsonl("chat.jsonl", chat_prompts()[0])
    keys = {"model": model, "instruction": CHAT[instruction][0], "traces": [str(traces)]}
    # As ours is, the LoRA's rate is searched once and then held for all instructions.
    rates = LORA_RATES if (instruction, model) == ("letter", common.SMALL) else LORA_RATES[:1]
    name, split = (instruction, CHAT_SPLIT) if model == common.SMALL else (f"{instruction}-360M", LARGER_SPLIT)
    run_case(name, keys | {"split": split}, CHAT[instruction][1], rates)


def agent() -> None:
    audit = editbuild.Recipe.load(common.ROOT / "recipes/spec-audit.toml")
    traces = common.write_jsonl("agent.jsonl", common.shortened_episodes(calls=3))
    keys = audit.model_dump(include={"model", "instruction", "chat_template"}) | {"traces": [str(traces)]}
    run_case("agent", keys)


def gemma() -> None:
    model = trained_gemma.trained_gemma4(common.WORK / "trained-gemma", layers=8, hidden=96, steps=400)
    traces = common.write_jsonl("synthetic.jsonl", episodes())
    run_case(
        "gemma",
        {"model": str(model), "instruction": trained_gemma.INSTRUCTION, "traces": [str(traces)]},
        rates=[0.03, 0.01, 0.004],
    )


CASES: dict[str, Callable[[], None]] = {
    name: lambda name=name: chat(name) for name in ("letter", "json", "python", "french", "poem")
}
CASES |= {f"{name}-360M": lambda name=name: chat(name, common.LARGER) for name in ("letter", "french")}
CASES |= {"agent": agent, "gemma": gemma}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--arms", default=",".join(ARMS))
    options = parser.parse_args()
    ARMS = options.arms.split(",")
    for case in options.cases:
        CASES[case]()
