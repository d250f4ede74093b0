"""How far bfloat16 moves each layer's write: `python -m benchmarks.rounding BUILD...`."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from editbuild.builds import lora
from editbuild.builds.checks.structure import read_arm, read_base
from editbuild.builds.evidence import held_out
from editbuild.builds.manifest import read_manifest
from editbuild.builds.source import read_source
from editbuild.edit import Neuron
from editbuild.models.families import family_of

MOST_CALLS = 4


@torch.no_grad()
def mlp_inputs(build: Path) -> tuple[dict[int, torch.nn.Module], dict[int, torch.Tensor]]:
    """Each edited layer's MLP, and its inputs [tokens, hidden] on the ON tokens of a few test calls."""
    manifest = read_manifest(build)
    model_class = getattr(transformers, family_of({"model_type": manifest.model.model_type}).model_class)
    text = (
        model_class.from_pretrained(read_source(build, manifest).model).float().get_submodule(manifest.model.text_path)
    )
    mlps = {figures.layer: text.layers[figures.layer].mlp for figures in manifest.layers}
    seen = {mlp: [] for mlp in mlps.values()}
    for mlp in seen:
        mlp.register_forward_pre_hook(lambda module, inputs: seen[module].append(inputs[0][0]))
    dataset = held_out(build, manifest)
    examples, on = dataset.part("test"), dataset.info.on
    for example in examples[:MOST_CALLS]:
        text(input_ids=torch.tensor(example.plain, dtype=torch.long)[None])
    is_on = np.concatenate([on.covers(example.regions) for example in examples[:MOST_CALLS]])
    return mlps, {layer: torch.cat(seen[mlp])[is_on] for layer, mlp in mlps.items()}


def served_write(inputs: torch.Tensor, old: Neuron, new: Neuron, nonlinearity, dtype: torch.dtype) -> torch.Tensor:
    """[tokens, hidden] what the neuron writes when base and adapter are separate products in `dtype`, as in vLLM."""
    inputs, base = inputs.to(dtype), old.map(lambda vector: torch.tensor(vector).to(dtype))
    change = [torch.tensor((after - before) / lora.ALPHA).to(dtype) for before, after in zip(old.vectors, new.vectors)]
    gate = inputs @ base.gate + lora.ALPHA * (inputs @ change[0])
    up = inputs @ base.up + lora.ALPHA * (inputs @ change[1])
    activation = (nonlinearity(gate) * up)[:, None]
    return (activation * base.down + activation * (lora.ALPHA * change[2])).double()


def write_errors(build: Path) -> np.ndarray:
    """[layers] the relative error of each write in bfloat16."""
    manifest, (mlps, inputs) = read_manifest(build), mlp_inputs(build)
    old, errors = read_base(build, manifest)[0], []
    for layer, new in read_arm(build, manifest, "edit", old).items():
        exact, rounded = (
            served_write(inputs[layer], old[layer], new, mlps[layer].act_fn, dtype)
            for dtype in (torch.float64, torch.bfloat16)
        )
        if new.down.any():
            errors.append(float((rounded - exact).norm() / exact.norm()))
    return np.array(errors)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        found = write_errors(Path(name))
        print(f"{name}: {len(found)} layers, median {np.median(found):.1%}, worst {found.max():.1%}")
