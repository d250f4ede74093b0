"""What a recipe would capture, and at what cost, from the tokenizer and config alone."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from editbuild.capture.units import plan_units
from editbuild.models.checkpoint import Checkpoint
from editbuild.models.hub import locate
from editbuild.models.runner import CHUNK_TOKENS, SHELF_BYTES
from editbuild.models.weights import compute_dtype, memory_budget, size_in_bytes
from editbuild.recipe import Recipe
from editbuild.traces.dataset import obstacle, prepare
from editbuild.traces.reading import read_traces
from editbuild.traces.sequences import Dataset, Region, Sequence

_RUNTIME_BYTES = 0.7e9  # Python, torch and transformers


def _spans(sequence: Sequence, tokenizer: Any) -> list[dict[str, str]]:
    return [
        {"region": Region(region).name.lower(), "text": tokenizer.decode([token for _, token in run])}
        for region, run in groupby(zip(sequence.regions.tolist(), sequence.plain.tolist()), key=lambda pair: pair[0])
    ]


def _cost(recipe: Recipe, checkpoint: Checkpoint, dataset: Dataset) -> dict[str, Any]:
    import torch

    dtype = compute_dtype(recipe.capture.dtype, checkpoint.config.dtype or torch.float32)
    text = checkpoint.skeleton(dtype).get_submodule(checkpoint.family.text_path)
    hidden, edited = checkpoint.text_config.hidden_size, len(checkpoint.layers_to_edit(recipe.layers))
    units = plan_units(dataset.part("fit"))
    unwritten = sum(sequence.starts[-1] > 0 for sequence in dataset.part("fit"))
    tokens = sum(unit.tokens for unit in units) + 4 * unwritten * recipe.capture.completion_tokens
    largest = max((unit.tokens for unit in units), default=0)
    streamed = size_in_bytes(text) > memory_budget(recipe.capture.memory_gb)
    weights = max(map(size_in_bytes, text.layers)) if streamed else size_in_bytes(text)
    keys = max(layer.self_attn.k_proj.out_features for layer in text.layers if hasattr(layer.self_attn, "k_proj"))
    width = max(layer.mlp.up_proj.out_features for layer in text.layers)
    stream, sample = 4 * hidden * largest, edited * recipe.gate.tokens * hidden
    working = 2 * keys * largest * dtype.itemsize + 6 * CHUNK_TOKENS * width * dtype.itemsize
    spill = max(0, stream - SHELF_BYTES)
    if recipe.write.method != "reference":  # the sweep holds every fit token between two layers
        spill = max(0, (4 + dtype.itemsize) * hidden * tokens - SHELF_BYTES)
    return {
        "tokens": int(tokens),
        "operations": 2.0 * tokens * sum(parameter.numel() for parameter in text.layers.parameters()),
        "dtype": str(dtype).removeprefix("torch."),
        "one_layer_at_a_time": streamed,
        "memory_bytes": int(_RUNTIME_BYTES + weights + working + min(stream, SHELF_BYTES) + 2 * sample),
        "disk_bytes": int(3 * sample + spill),
    }


def inspect(recipe: Recipe | str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Counts over all that was read, the split, tokens by region, sample calls, and the cost of capture."""
    recipe = Recipe.of(recipe, overrides)
    traces = read_traces(recipe)
    checkpoint = Checkpoint(locate(recipe.model_location, recipe.revision, weights=False))
    dataset = prepare(recipe, traces, checkpoint.tokenizer, checkpoint.text_config.max_position_embeddings)
    info = dataset.info
    totals = sum((np.bincount(s.regions, minlength=len(Region)) for s in dataset.sequences), np.zeros(len(Region), int))
    return info.counts | {
        "region": info.region,
        "thinking": info.thinking,
        "markers": info.markers.model_dump(exclude_none=True),
        "split": info.split.model_dump(),
        "dropped": info.dropped,
        "notes": info.notes,
        "cannot_build": obstacle(dataset, recipe),
        "tokens": {region.name.lower(): int(totals[region]) for region in Region},
        "cost": _cost(recipe, checkpoint, dataset),
        "samples": [{"task": s.task, "spans": _spans(s, checkpoint.tokenizer)} for s in dataset.sequences[:2]],
    }
