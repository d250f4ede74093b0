"""Gemma-4-31B's shape in w4a16, with RANDOM weights, one layer at a time. Needs 25 GB of disk."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from benchmarks import common

# isort: split
import numpy as np
import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig

from editbuild import Recipe, build, inspect
from editbuild.methods.refine.descent import Descent
from editbuild.methods.refine.groups import Group
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.head import BlockProduct
from editbuild.models.tree import grow_tree
from editbuild.models.weights import compute_dtype
from editbuild.traces.dataset import prepare
from editbuild.traces.reading import read_traces
from examples.episodes import episodes
from examples.random_models import GEMMA4_31B_SCALARS, W4A16, gemma_style_tokenizer, small_config

DEPTH, EDITED_LAYERS = 60, 45
LONG_CALL_TOKENS, LONG_THOUGHT_TOKENS = 16_000, 1000
SHAPE = {
    "vocab_size": 262144,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 1024,
}


def config_31b(layers: int) -> PreTrainedConfig:
    config = small_config("gemma4", layers, 5376, **SHAPE)
    config.dtype, config.quantization_config = torch.bfloat16, W4A16
    return config


def long_calls(tasks: int) -> list[dict]:
    """Episodes whose calls pass 16,000 tokens. The first thought alone fills a batch of refinement."""
    records = episodes()[:tasks]
    for record in records:
        _, request, first_call, *_ = record["messages"]
        request["content"] += " the" * (LONG_CALL_TOKENS - LONG_THOUGHT_TOKENS)
        first_call["reasoning_content"] += " the" * LONG_THOUGHT_TOKENS
    return records


def write_checkpoint(layers: int) -> Path:
    """60 layers are the 31B's; 2 are one sliding and one global layer."""
    folder = common.WORK / f"gemma4-31b-shape-{layers}"
    if (folder / "model.safetensors.index.json").exists():
        return folder
    config_31b(layers).save_pretrained(folder)
    gemma_style_tokenizer().save_pretrained(folder)
    text, bits, places = Checkpoint(folder).skeleton().model.language_model, np.random.SFC64(0), {}
    for shard in ["embed_tokens.", "norm.", *(f"layers.{index}." for index in range(layers))]:
        tensors = {}
        for name, like in ((name, like) for name, like in text.state_dict().items() if name.startswith(shard)):
            if name.endswith("_proj.weight"):
                rows, columns = like.shape
                tensors[f"{name}_packed"] = torch.from_numpy(bits.random_raw(rows * columns // 16).view(np.int32)).view(
                    rows, -1
                )
                signs = torch.randint(2, (rows, columns // 32)) * 2 - 1  # int4 averages -0.5, which must not add up
                tensors |= {f"{name}_scale": (0.003 * signs).bfloat16(), f"{name}_shape": torch.tensor(like.shape)}
            elif like.ndim == 2:
                tensors[name] = (0.02 * torch.randn(4096, like.shape[1])).bfloat16().repeat(len(like) // 4096, 1)
            else:
                value = (
                    GEMMA4_31B_SCALARS[int(name.split(".")[1])]
                    if "scalar" in name
                    else 0.06
                    if "q_norm" in name
                    else 0.6
                )
                tensors[name] = torch.full(like.shape, value, dtype=torch.bfloat16)
        tensors = {f"model.language_model.{name}": tensor for name, tensor in tensors.items()}
        save_file(tensors, folder / f"model-{shard}safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"model-{shard}safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def matmul_rate() -> float:
    """The best of a few products of the MLP's shape, in the dtype of a build, in operations a second."""
    dtype = compute_dtype("auto", torch.bfloat16)
    states, weight, seconds = torch.randn(1024, 5376).to(dtype), torch.randn(21504, 5376).to(dtype), []
    for _ in range(6):
        started = time.perf_counter()
        torch.nn.functional.linear(states, weight)
        seconds.append(time.perf_counter() - started)
    return 2 * len(states) * weight.numel() / min(seconds)


def operations(recipe: Recipe) -> tuple[int, float]:
    """Distinct tokens, and the multiply-adds (counted twice) that they need: projections and visible attention."""
    checkpoint = Checkpoint(Path(recipe.model))
    dataset = prepare(recipe, read_traces(recipe), checkpoint.tokenizer, 2**15)
    fit = dataset.part("fit")
    taught = [s.teacher_through(dataset.info.on) for s in fit]
    tree, total = grow_tree([s.plain for s in fit] + taught), 0.0
    for layer in checkpoint.skeleton().model.language_model.layers:
        seen = np.minimum(tree.positions + 1, layer.self_attn.sliding_window or 2**31).sum()
        total += (
            2.0 * len(tree) * sum(p.numel() for p in layer.parameters())
            + 4.0 * seen * layer.self_attn.q_proj.out_features
        )
    return len(tree), total


def recipe_for(depth: int, records: list, **keys: object) -> Path:
    given = {"model": write_checkpoint(depth), "instruction": "Check every edge case.", "capture.memory_gb": 2}
    return common.write_recipe(
        "full-shape", given | {"traces": [common.write_jsonl("full-shape.jsonl", records)]} | keys
    )


def time_capture(name: str, layers: int, records: list, **keys: object) -> None:
    recipe = recipe_for(layers, records, **{"split.tune": 0, "split.test": 0, "write.dose": 1} | keys)
    tokens, work = operations(Recipe.load(recipe))
    rate, figures = matmul_rate(), common.command("capture", recipe, "--out", common.fresh("full-shape"))
    figures["estimated_gb"] = round(inspect(recipe)["cost"]["memory_bytes"] / 1e9, 2)
    share = round(work / figures["seconds"] / rate, 2)
    common.report(name, figures | {"tokens": tokens, "matmul_gflops": round(rate / 1e9), "share_of_matmul_rate": share})


def all_layers() -> None:
    time_capture("60 layers, about 1,000 tokens with and without the instruction", 60, episodes()[:3])


def long_call() -> None:
    long, short = episodes()[:2]
    long["messages"][1]["content"] += " the" * 31400
    time_capture("a sliding and a global layer, a call of 32,000 tokens", 2, [long, short], placement="last-user")


def bytes_per_edited_layer(descent: Descent, groups: list[Group]) -> int:
    """What stays in memory for each: its learner, and its input for the backward pass of the largest batch."""
    learner = descent.learners[0]
    owners = (learner, learner.stepper, learner.start, learner.start.whitening)
    state = sum(value.nbytes for owner in owners for value in vars(owner).values() if torch.is_tensor(value))
    tokens = max(len(batch.live.nodes) for group in groups for batch in group.batches)
    return state + tokens * learner.values[0].nbytes


def watched_build(recipe: str) -> None:
    """Prints the processor seconds of the head's products, which do not grow with depth, and the bytes that do."""
    figures, descend = {"head_seconds": 0.0}, Descent.run

    def timing(product: Callable) -> Callable:
        def run(*arguments: object) -> object:
            began, result = time.process_time(), product(*arguments)
            figures["head_seconds"] += time.process_time() - began
            return result

        return staticmethod(run)

    def weighing(descent: Descent, fit: list[Group], *rest: object) -> None:
        descend(descent, fit, *rest)
        figures["layer_bytes"] = bytes_per_edited_layer(descent, fit)

    products = {name: timing(getattr(BlockProduct, name)) for name in ("forward", "backward")}
    with mock.patch.multiple(BlockProduct, **products), mock.patch.object(Descent, "run", weighing):
        build(recipe, common.fresh("full-shape"))
    print(json.dumps(figures))


def default_method() -> None:
    """One pass over enough episodes to fill the gates' sample, with a sliding and a global layer edited."""
    keys = {"split.fit": 22, "split.tune": 1, "split.test": 0, "write.epochs": 1, "layers": [0, 1]}
    # A fixed dose, since an edit of random weights may not help, and would then be refused.
    recipe = recipe_for(2, episodes()[:23], **keys | {"write.dose": 1})
    figures = common.timed("-c", "import sys, benchmarks.full_shape as shape; shape.watched_build(sys.argv[1])", recipe)
    figures |= json.loads(figures.pop("output")[-1])
    figures["layer_seconds"] = (figures["cpu_seconds"] - figures["head_seconds"]) / 2
    figures["extrapolated"] = {
        "cpu_seconds": figures["head_seconds"] + DEPTH * figures["layer_seconds"],
        "peak_gb": figures["peak_gb"] + (EDITED_LAYERS - 2) * figures["layer_bytes"] / 1e9,
    }
    described = inspect(recipe)
    common.report("default build, 2 layers", figures | {key: described[key] for key in ("tokens", "cost")})


if __name__ == "__main__":
    for case in sys.argv[1:] or ("all_layers", "long_call", "default_method"):
        globals()[case]()
