import copy
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

from editbuild.capture.statistics import Statistics
from editbuild.models import attention, head, kernels
from editbuild.recipe.new_file import toml_value
from editbuild.traces.examples import On
from examples.trained_gemma import INSTRUCTION

ROOT = Path(__file__).parent.parent
ON_THOUGHT, ON_REPLY = On.named("thought"), On.named("reply")


def write_recipe(folder, model, traces, name="recipe", **keys):
    """Keys use `__` for a dot. The default is the reference method at a small fixed dose."""
    given = {"model": str(model), "instruction": INSTRUCTION, "traces": [str(traces)]}
    given |= {"write__method": "reference", "write__dose": 0.5, "gate__tokens": 512} | keys
    path = Path(folder) / f"{name}.toml"
    path.write_text("".join(f"{key.replace('__', '.')} = {toml_value(value)}\n" for key, value in given.items()))
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def snapshot(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def run_module(*arguments, env=None, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, check=False)


def as_if_large(monkeypatch):
    """Have a tiny model take the paths that only one of real size reaches."""
    monkeypatch.setattr(kernels, "_WORTH_ONEDNN", 0)
    monkeypatch.setattr(head, "_LARGEST_WHOLE_HEAD", 0)
    monkeypatch.setattr(head, "_WEIGHTS_AT_ONCE", 2**15)
    monkeypatch.setattr(attention, "SCORES_IN_CACHE", 1)


def load_model(folder):
    """With transformers' own loader, which editbuild does not use."""
    config = json.loads((Path(folder) / "config.json").read_text())
    options = {}
    if "quantization_config" in config:
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    kind = getattr(transformers, config["architectures"][0])
    attention = "eager" if config["model_type"] == "gemma2" else "sdpa"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return kind.from_pretrained(folder, attn_implementation=attention, **options).float().eval()


def with_adapter(model, adapter):
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return PeftModel.from_pretrained(copy.deepcopy(model), adapter).get_base_model()


def decoder(model):
    return getattr(model.model, "language_model", model.model)


def statistics_of(build):
    return Statistics(Path(build) / "inputs/statistics.safetensors")


def as_ids(tokens):
    return torch.tensor(np.asarray(tokens), dtype=torch.long)[None]


@torch.no_grad()
def layer_outputs(model, tokens):
    """[layers, tokens, hidden] from an ordinary forward pass."""
    outputs = []
    hooks = [layer.register_forward_hook(lambda _, __, out: outputs.append(out[0])) for layer in decoder(model).layers]
    decoder(model)(input_ids=as_ids(tokens), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(outputs)


@torch.no_grad()
def log_probabilities(model, examples, on, instructed=False):
    """[ON positions, vocabulary]"""
    parts = []
    for example in examples:
        tokens, offset = (example.teacher, example.offset) if instructed else (example.plain, 0)
        logits = model(as_ids(tokens), use_cache=False).logits[0]
        parts.append(logits[np.flatnonzero(on.covers(example.regions)) + offset].double().log_softmax(-1))
    return torch.cat(parts)


def shifts_by_task(model, examples, on):
    """Per task, the sum [layers, hidden] of teacher minus plain over ON positions, and their count."""
    tasks = {}
    for s in examples:
        at = np.flatnonzero(on.covers(s.regions))
        shift = (layer_outputs(model, s.teacher)[:, at + s.offset] - layer_outputs(model, s.plain)[:, at]).sum(1)
        total, count = tasks.get(s.task, (0, 0))
        tasks[s.task] = (total + shift.double().numpy(), count + len(at))
    return list(tasks.values())


def mean_shift(tasks):
    return sum(total for total, _ in tasks) / sum(count for _, count in tasks)


@torch.no_grad()
def local_writes(plain, edited, examples, on):
    """[layers, hidden]: each edited layer minus the unedited layer on the same input, averaged over ON positions."""
    total, count = 0, 0
    for s in examples:
        at, differences, hooks = np.flatnonzero(on.covers(s.regions)), [], []
        for old, new in zip(decoder(plain).layers, decoder(edited).layers):

            def compare(_, args, kwargs, out, new=new, at=at, differences=differences):
                differences.append((new(*args, **kwargs) - out)[0, at].sum(0))

            hooks.append(old.register_forward_hook(compare, with_kwargs=True))
        decoder(plain)(input_ids=as_ids(s.plain), use_cache=False)
        for hook in hooks:
            hook.remove()
        total, count = total + torch.stack(differences).double().numpy(), count + len(at)
    return total / count


def accumulate(writes, scalars):
    stream = np.zeros_like(writes)
    for index, scalar in enumerate(scalars):
        stream[index] = writes[index] + (scalar * stream[index - 1] if index else 0)
    return stream


def wanted_stream(tasks, scalars, dose, gamma=0.9):
    """The method's target, written out apart from the solver."""

    def deltas(part):
        mu = mean_shift(part)
        return mu / scalars[:, None] - gamma * np.vstack([0 * mu[0], mu[:-1]])

    agreement = np.maximum(0, [cosine(a, b) for a, b in zip(deltas(tasks[::2]), deltas(tasks[1::2]))])
    return accumulate(deltas(tasks) * (scalars * dose * 2 * agreement / (1 + agreement))[:, None], scalars)


def scalars_of(model):
    return np.array([float(getattr(layer, "layer_scalar", 1)) for layer in decoder(model).layers])


def cosine(a, b):
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
