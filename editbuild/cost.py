"""What a build would cost, from the tokenizer and config alone. The constants were fitted to measured builds."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.models.checkpoint import Checkpoint
from editbuild.models.devices import CPU
from editbuild.models.kernels import linear
from editbuild.models.placement import place
from editbuild.models.runner import CHUNK_TOKENS
from editbuild.models.shape import Shape
from editbuild.models.spill import MOST_DISK_BYTES
from editbuild.models.tree import grow_tree
from editbuild.models.weights import compute_dtype
from editbuild.recipe.keys import Recipe
from editbuild.results.cost import Cost
from editbuild.traces.examples import Dataset, Example

SHORT_ANSWER_TOKENS = 8
_RUNTIME_BYTES, _IMPORT_SECONDS = 0.7e9, 5
_ELEMENTWISE_OPERATIONS = 33_000  # what a layer's other work takes, per channel of the stream, in a product's units
_LOAD_OPERATIONS = 1000  # likewise, to read and unpack a weight
_PACKED_BYTES = 0.5 + 2 / 32  # of a w4a16 weight, with its share of a scale
_TOKENS_TO_WRITE_A_PROMPT = 45  # with its share of the request, and of the lines that are not kept
_PARTS = ("fit", "tune", "test")
_PASSES_AN_EPOCH = 2  # forward and back
_HEAD_PRODUCTS_A_PASS = 1.5  # the teacher's logits are computed anew too
_STEP_TOKENS, _MOST_TRAINED_TOKENS = 512, 2**15


@dataclass(frozen=True)
class _Tokens:
    """Distinct tokens of some examples, with the answers that are still to be written."""

    plain: int
    teacher: int
    on: int
    written: int

    @classmethod
    def of(cls, examples: list[Example], dataset: Dataset, answer_tokens: int) -> "_Tokens":
        if not examples:
            return cls(0, 0, 0, 0)
        written = answer_tokens * sum(int(example.starts[-1] > 0) for example in examples)
        on = sum(int(dataset.info.on.covers(example.regions).sum()) for example in examples)
        plain = len(grow_tree([example.plain for example in examples]))
        teacher = len(grow_tree([example.teacher for example in examples]))
        return cls(plain + written, teacher + written, on + written, written)


@dataclass(frozen=True)
class _Work:
    """The whole build, as so many tokens of a plain forward pass through the layers, and through the output head."""

    layers: float
    head: float

    @classmethod
    def of(cls, recipe: Recipe, dataset: Dataset, answer_tokens: int) -> "_Work":
        entry = recipe.write.entry
        answers = 1 if entry.learns_from_teacher_text else 2
        fit, tune, test = (_Tokens.of(dataset.part(name), dataset, answers * answer_tokens) for name in _PARTS)
        written, trained = fit.written + tune.written + test.written, fit.on
        layers = entry.passes * (fit.plain + fit.teacher) + _Tokens.of(dataset.variants_of("fit"), dataset, 0).plain
        if fit.written:
            layers += answers * (tune.teacher + test.teacher) + (answers - 1) * (fit.plain + fit.teacher)
        elif entry.learns_from_teacher_text:  # it reads about half of each task again, to retell two calls
            written = 2 * answer_tokens * len(dataset.info.split.fit)
            layers += (fit.teacher + tune.teacher + test.teacher) / 2 + written
            trained += written

        on_passes = min(entry.on_passes, _PASSES_AN_EPOCH * (recipe.write.epochs or math.inf))
        descent = on_passes * min(trained, _MOST_TRAINED_TOKENS)
        tuning_passes = entry.tuning_passes * recipe.write.needs_tuning_tasks
        prompts = _TOKENS_TO_WRITE_A_PROMPT * len(dataset.info.written_prompts)
        return cls(
            layers=layers + descent + tuning_passes * tune.plain + prompts,
            head=written + _HEAD_PRODUCTS_A_PASS * (descent + tuning_passes * tune.on),
        )


def _matmul_rate(dtype: torch.dtype) -> float:
    """Operations a second, from a few products."""
    rows, weight = torch.ones(256, 1024, dtype=dtype), torch.ones(2048, 1024, dtype=dtype)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        linear(rows, weight)
        times.append(time.perf_counter() - start)
    return 2 * len(rows) * weight.numel() / min(times)


def estimate_cost(recipe: Recipe, checkpoint: Checkpoint, dataset: Dataset) -> Cost:
    """`dataset` has empty completions where the model is still to write them."""
    stored = checkpoint.config.dtype or torch.float32
    dtype = compute_dtype(recipe.capture.dtype, stored)
    shape = Shape.of(checkpoint.skeleton(dtype).get_submodule(checkpoint.family.text_path))
    stored_share = (_PACKED_BYTES if checkpoint.quantized else stored.itemsize) / dtype.itemsize
    stored_bytes = [size * stored_share for size in shape.layer_bytes]
    placement = place(shape, stored_bytes, recipe.capture.memory_gb)
    streamed, device = not placement.ready, placement.devices[0]

    context = float(np.mean([len(example.plain) for example in dataset.examples] or [0]))
    per_token = 2 * shape.layer_parameters + shape.depth * shape.hidden * (_ELEMENTWISE_OPERATIONS + 4 * context)
    if streamed:
        per_token = 1.3 * per_token + _LOAD_OPERATIONS * shape.layer_parameters / _STEP_TOKENS
    rate = _matmul_rate(dtype) if device == CPU else None

    def seconds(work: _Work) -> float | None:
        return rate and _IMPORT_SECONDS + (work.layers * per_token + work.head * 2 * shape.head_parameters) / rate

    length = recipe.capture.completion_tokens
    work, fit = _Work.of(recipe, dataset, length), _Tokens.of(dataset.part("fit"), dataset, length)
    short_work = _Work.of(recipe, dataset, min(length, SHORT_ANSWER_TOKENS)) if fit.written else None
    kept = fit.plain * (shape.key_value_bytes if recipe.write.entry.on_passes else 8 * shape.hidden)
    in_memory = min(kept, placement.spare[device] / 2)
    working = CHUNK_TOKENS * shape.backward_bytes / shape.depth + 2**15 * shape.hidden * 4
    if recipe.write.entry.on_passes:
        working += _STEP_TOKENS * (4 * shape.depth * shape.hidden if streamed else shape.backward_bytes)
    weights = sum(stored_bytes[: placement.held]) + 2 * max(shape.layer_bytes) if streamed else shape.weight_bytes
    sample = recipe.write.entry.needs_capture * shape.depth * recipe.gate.tokens * shape.hidden
    return Cost(
        tokens=int(work.layers),
        operations=2.0 * (work.layers * shape.layer_parameters + work.head * shape.head_parameters),
        seconds=seconds(work),
        seconds_with_short_answers=seconds(short_work) if short_work else None,
        dtype=str(dtype).removeprefix("torch."),
        one_layer_at_a_time=streamed,
        memory_bytes=int(_RUNTIME_BYTES + weights + working + in_memory + 2 * sample),
        disk_bytes=int(3 * sample + min(kept - in_memory, MOST_DISK_BYTES)),
    )
