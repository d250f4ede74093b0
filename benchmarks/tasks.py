"""Does the edit do the prompt's job, and at what cost? `python -m benchmarks.tasks [TASK[:PART] ...]`.

Each finished part is kept, so a stopped run goes on where it was. Costs are CPU seconds on one thread.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import common

# isort: split
import torch
from peft import PeftModel

import editbuild
from benchmarks import catalogue
from benchmarks.lora import Lora, Setup
from benchmarks.subjects import kept
from editbuild.capture.job import Job
from editbuild.capture.model import Loaded
from editbuild.evaluate.grading import rate_answers
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.generation import Sampling, write
from editbuild.models.hub import locate
from editbuild.models.runner import Runner
from editbuild.models.weights import Weights
from editbuild.recipe.keys import Markers
from editbuild.results.trying import ARMS
from editbuild.scoring.teacher import Teacher
from editbuild.storage.cache import Cache
from editbuild.traces.chat import Chat
from editbuild.traces.messages import Message

TASKS = ("travel", "work", "ratings")
RIVAL_PROMPTS = 128
CLOSE_ENOUGH = 0.02  # a rival stops once it is this near the prompt's score, which is all that the edit is asked for
FAST_LORA = Setup(rank=16, targets="all-linear", rate=5e-4, batch_tasks=8, epochs=4)


def edit(task: str) -> dict:
    """The default build, as a whole process."""
    return catalogue.task(task).cost()


def scores(task: str) -> dict:
    """No edit, the prompt, the edit and its control, through PEFT."""
    subject = catalogue.task(task)
    return {arm: subject.score(subject.build(), arm) for arm in ARMS}


def accuracy(runner: Runner, task: str, wanted: float) -> float:
    """Of the adapter on the runner's model. It gives up, with the score so far, once `wanted` is out of reach."""
    chat = Chat(runner.weights.checkpoint.tokenizer, None, Markers(), False)
    test, passed = catalogue.task(task).test, []
    rows = test.rows
    for start in range(0, len(rows), 50):
        some = rows[start : start + 50]
        prompts = [chat.render([Message("user", row["prompt"])]) for row in some]
        texts = [written.text for written in write(runner, chat, prompts, Sampling(test.answer_tokens))]
        passed += rate_answers(chat, prompts, texts, None, [row["expect"] for row in some])["passed"]
        if passed.count(False) > (1 - wanted) * len(rows) + 1e-9:
            break
    return sum(passed) / len(passed)


def wanted_score(task: str) -> float:
    subject = catalogue.task(task)
    return subject.score(subject.build(), "prompted") - CLOSE_ENOUGH


def fast_lora(task: str) -> dict:
    """Our generation and loss, but an ordinary LoRA. Imports are not charged, nor is scoring."""
    wanted, began, epochs = wanted_score(task), time.process_time(), []
    split = {"fit": RIVAL_PROMPTS - 1, "tune": 1, "test": 0, "vary": False}
    recipe = editbuild.Recipe(**catalogue.task(task).keys, split=split)
    job = Job(recipe, Cache(common.fresh(f"tasks/{task}/lora")), Loaded())
    examples, runner = job.examples, job.model.runner
    teacher = Teacher(runner, examples.teacher_states)
    for epoch in Lora(runner, teacher, examples.dataset.examples, examples.dataset.info.on, FAST_LORA).epochs():
        paused = time.process_time()
        last = epoch == FAST_LORA.epochs
        epochs.append({"cpu_seconds": paused - began, "accuracy": accuracy(runner, task, 0 if last else wanted)})
        began += time.process_time() - paused
        if epochs[-1]["accuracy"] >= wanted - 1e-9:
            break
    return epochs[-1] | {"epochs": epochs}


def trl_command(job: str, task: str) -> list[str]:
    folders = [common.data() / "tasks" / task, common.WORK / "tasks" / task / "trl"]
    script = Path(__file__).with_name("trl_rival.py")
    return list(map(str, [os.environ["TRL_PYTHON"], script, job, common.LARGE, *folders, RIVAL_PROMPTS]))


def trl(task: str) -> dict:
    """Transformers writes the answers, and TRL trains. See trl_rival.py."""
    subprocess.run(trl_command("write", task), check=True)
    wanted, epochs = wanted_score(task), []
    # Scored a layer at a time, since the rival needs the memory.
    weights = Weights(Checkpoint(locate(common.LARGE, None, weights=True)), memory_gb=1)
    with subprocess.Popen(
        trl_command("train", task), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as rival:
        for line in rival.stdout:
            if not line.startswith("checkpoint"):
                continue
            saved = json.loads(line.removeprefix("checkpoint"))
            peft = PeftModel.from_pretrained(weights.model, common.WORK / "tasks" / task / "trl/adapter")
            epochs.append(saved | {"accuracy": accuracy(Runner(weights), task, 0 if saved["last"] else wanted)})
            peft.unload()
            if epochs[-1]["accuracy"] >= wanted - 1e-9:
                break
            print(file=rival.stdin, flush=True)
        else:
            if rival.wait():
                sys.exit(f"TRL ended with exit code {rival.returncode}")
        rival.terminate()
    return epochs[-1] | {"epochs": epochs}


PARTS = {"edit": edit, "scores": scores, "fast_lora": fast_lora, "trl": trl}


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # threads that spin while they wait would count as work
    torch.set_num_threads(1)
    for argument in sys.argv[1:] or TASKS:
        task_name, _, only = argument.partition(":")
        for part_name in [only] if only else PARTS:
            path = common.WORK / "tasks" / task_name / f"{part_name}.json"
            common.report(f"{task_name} {part_name}", kept(path, partial(PARTS[part_name], task_name)))
