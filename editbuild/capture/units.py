"""A unit of work: a few whole tasks, run through the model together, giving sums that can be merged."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.capture.layers import matrix_norm
from editbuild.capture.sampling import Sample, task_numbers
from editbuild.models.runner import Runner, View
from editbuild.models.tree import Tree, grow_tree
from editbuild.models.units import Unit
from editbuild.traces.examples import On


def sampled_nodes(sample: Sample, unit: Unit, paths: list[np.ndarray], teacher: bool = False) -> np.ndarray:
    """The nodes of the sampled tokens that fall in a unit. With `teacher`, of their twins, which prompts lack."""
    own = (sample.examples >= unit.first) & (sample.examples < unit.first + len(unit.examples))
    nodes = []
    for number, position in zip(sample.examples[own] - unit.first, sample.positions[own]):
        nodes.append(paths[number][position + (unit.examples[number].offset if teacher else 0)])
    return np.array(nodes, np.int64)


def rms(rows: torch.Tensor) -> torch.Tensor:
    """[tokens] the root mean square of each of `rows` [tokens, hidden]."""
    return (rows.float().square().mean(-1) + 1e-6).sqrt()


@dataclass(frozen=True)
class _Nodes:
    """The nodes of a unit's tree at which something is measured."""

    on: np.ndarray  # [ON positions] without the instruction
    twins: np.ndarray  # [ON positions] the same with it
    tasks: np.ndarray  # [ON positions] their task's number
    plain: np.ndarray  # every distinct node without the instruction
    sampled: np.ndarray  # those of the gate sample


def _plan(unit: Unit, on: On, sample: Sample) -> tuple[Tree, _Nodes]:
    examples = unit.examples
    plain = [example.plain for example in examples]
    tree = grow_tree(plain + [example.teacher_through(on) for example in examples])
    plain_paths, teacher_paths = tree.paths[: len(plain)], tree.paths[len(plain) :]

    on_nodes, twins, tasks = [], [], []
    for example, task, path, teacher_path in zip(examples, task_numbers(examples), plain_paths, teacher_paths):
        positions = np.flatnonzero(on.covers(example.regions))
        on_nodes.append(path[positions])
        twins.append(teacher_path[positions + example.offset])
        tasks.append(np.full(len(positions), task, np.int64))
    return tree, _Nodes(
        on=np.concatenate(on_nodes),
        twins=np.concatenate(twins),
        tasks=np.concatenate(tasks),
        plain=np.unique(np.concatenate(plain_paths)),
        sampled=sampled_nodes(sample, unit, tree.paths),
    )


class _Sums:
    """One layer's sums over a unit. The runner calls it with each chunk."""

    def __init__(self, nodes: _Nodes, hidden: int, width: int) -> None:
        self.nodes = nodes
        self.shift = torch.zeros(nodes.tasks.max(initial=-1) + 1, hidden, dtype=torch.float64)  # by task
        self.mlp_direction = torch.zeros(hidden, dtype=torch.float64)
        self.total = torch.zeros(width, dtype=torch.float64)  # of each neuron's absolute activation
        self.largest = torch.zeros(width)
        self.features = torch.zeros(len(nodes.sampled), hidden, dtype=torch.bfloat16)
        self.mlp_rms = torch.zeros(len(nodes.sampled))

    def __call__(self, view: View) -> None:
        for nodes, sign in ((self.nodes.twins, 1), (self.nodes.on, -1)):
            entries, rows = view.select(nodes)
            tasks = torch.from_numpy(self.nodes.tasks[entries])
            self.shift.index_add_(0, tasks, view.output[rows].cpu().double(), alpha=sign)
        written = view.mlp_output[rows].float()  # at the ON nodes
        self.mlp_direction += (written / rms(written)[:, None]).sum(0).cpu()

        _, rows = view.select(self.nodes.plain)
        if len(rows):
            loudness = view.activation.index_select(0, torch.from_numpy(rows).to(written.device)).abs_()
            torch.maximum(self.largest, loudness.amax(0).cpu(), out=self.largest)
            self.total += loudness.sum(0).cpu()

        entries, rows = view.select(self.nodes.sampled)
        self.features[entries] = view.mlp_input[rows].bfloat16().cpu()
        self.mlp_rms[entries] = rms(view.mlp_output[rows]).cpu()

    def arrays(self, index: int) -> dict[str, np.ndarray]:
        """Under their names in a unit's file."""
        return {
            f"{index}.shift": self.shift.numpy(),
            f"{index}.mlp_direction": self.mlp_direction.numpy(),
            f"{index}.total": self.total.numpy(),
            f"{index}.largest": self.largest.numpy(),
            f"{index}.features": self.features.view(torch.int16).numpy(),  # NumPy has no bfloat16
            f"{index}.mlp_rms": self.mlp_rms.numpy(),
        }


@torch.no_grad()
def run_unit(
    runner: Runner, unit: Unit, layers: list[int], on: On, sample: Sample, tick: Callable[[float], None]
) -> dict[str, np.ndarray]:
    """Run the unit with and without the instruction. Returns the sums of each of `layers`, by name."""
    tree, nodes = _plan(unit, on, sample)
    result = {"on_counts": np.bincount(nodes.tasks), "tokens": np.array([len(nodes.plain)])}
    stream, depth = runner.open(tree), layers[-1] + 1
    for index in runner.layers(depth):
        if index in layers:
            matrices = runner.matrices(index)
            sums = _Sums(nodes, *matrices[-1].shape)
            runner.step(index, stream, watch=sums)
            result |= sums.arrays(index)
            if unit.first == 0:  # measured now, while the weights are in memory
                result[f"{index}.matrix_norms"] = np.array(list(map(matrix_norm, matrices)))
        else:
            runner.step(index, stream)
        tick(unit.tokens / depth)
    return result
