"""One plain pass that gives each layer its gate and the neuron to replace, and the first groups their constants."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from editbuild.edit import Neuron
from editbuild.errors import CheckFailed
from editbuild.methods.gates import CHANCE_AUC
from editbuild.methods.refine.gate import fit_gate
from editbuild.methods.refine.groups import Group
from editbuild.methods.refine.tool_cost import tool_costs
from editbuild.methods.refine.whitening import Whitening
from editbuild.models.devices import moved
from editbuild.models.runner import Runner, View
from editbuild.models.spill import Spillable
from editbuild.models.tree_attention import TreeKeys
from editbuild.progress import progress, say
from editbuild.scoring.auc import roc_auc
from editbuild.storage.files import replacing
from editbuild.traces.examples import On, Region

ON_TOKENS, OFF_TOKENS = 3072, 6144  # the most that a gate is fitted on
CONTRAST_TOKENS, TOLD_APART_AUC = 1536, 0.98
ENOUGH_TASKS, ENOUGH_TOKENS, MOST_TOKENS = 32, 2**15, 2**18  # of the groups that the sample is drawn from
GAUGE_TOKENS, GUARD_TOKENS = 384, 1536


@dataclass(frozen=True)
class Start:
    """What descent needs to know of one layer. Vectors are [hidden]."""

    neuron: int
    old_column: torch.Tensor  # unit length
    gate: torch.Tensor  # averages 1 on ON tokens
    gate_auc: float  # on tuning tasks
    whitening: Whitening
    gauge_inputs: torch.Tensor  # [tokens, hidden] some ON tokens, on which the write's size is measured
    gauge_rms: torch.Tensor  # [tokens] of the MLP's own output there
    guard_inputs: torch.Tensor  # [tokens, hidden] the OFF tokens that come nearest to opening the gate

    @property
    def removal(self) -> Neuron[torch.Tensor]:
        """A replacement that writes nothing."""
        nothing = torch.zeros_like(self.gate)
        return Neuron(self.neuron, nothing, nothing, nothing)

    def save(self, path: Path) -> None:
        """The file appears whole or not at all."""
        with replacing(path) as scratch:
            torch.save(asdict(self), scratch)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "Start":
        """What `save` wrote, on whichever device the layer has now."""
        saved = moved(torch.load(path, "cpu", weights_only=True), device)
        return cls(**saved | {"whitening": Whitening(**saved["whitening"])})


def _evenly(items: np.ndarray, most: float) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(int(most) + 1, len(items))).astype(int)]


class _Sampled:
    """A group on its way through the pass, with the nodes that it gives to the gates."""

    def __init__(self, runner: Runner, group: Group, on: On, share: float) -> None:
        self.group, self.stream = group, runner.open(group.tree)
        self.rehearsed: Spillable | None = None  # the current layer's keys and values
        self.on = _evenly(np.flatnonzero(on.covers(group.regions)), share * ON_TOKENS)
        is_written = ~on.covers(group.regions) & (group.regions > Region.EARLIER)
        self.contrasts = _evenly(np.flatnonzero(is_written & group.is_contrast), share * CONTRAST_TOKENS)
        written = _evenly(np.flatnonzero(is_written & ~group.is_contrast), share * OFF_TOKENS / 2)
        prompts = _evenly(np.flatnonzero(group.regions == Region.PROMPT), share * OFF_TOKENS - len(written))
        self.off = np.union1d(written, prompts)


class _Evidence:
    """What some groups show of one layer."""

    def __init__(self) -> None:
        self.on: list[torch.Tensor] = []  # the MLP's inputs
        self.off: list[torch.Tensor] = []
        self.contrasts: list[torch.Tensor] = []
        self.on_rms: list[torch.Tensor] = []  # of its output
        self.loudness = torch.zeros(())
        """[width] each neuron's squared activation, relative to the MLP's output, summed over OFF tokens."""

    def add(self, sampled: _Sampled, view: View) -> None:
        on, off = view.select(sampled.on)[1], view.select(sampled.off)[1]
        mean_squares = view.mlp_output.float().square().mean(-1) + 1e-12
        self.on.append(view.mlp_input[on].float())
        self.off.append(view.mlp_input[off].float())
        self.contrasts.append(view.mlp_input[view.select(sampled.contrasts)[1]].float())
        self.on_rms.append(mean_squares[on].sqrt())
        self.loudness = self.loudness + (1 / mean_squares[off]) @ view.activation[off].float().square()


def _leading(groups: list[Group], share: float) -> list[Group]:
    """The first groups, until they are varied enough to stand for all."""
    tasks = tokens = 0
    for count, group in enumerate(groups, 1):
        tasks, tokens = tasks + len({example.task for example in group.examples}), tokens + len(group.tree)
        if (tasks >= share * ENOUGH_TASKS and tokens >= share * ENOUGH_TOKENS) or tokens >= share * MOST_TOKENS:
            return groups[:count]
    return groups


class PlainPass:
    """Each old neuron is removed as soon as it is chosen, so the layers above see what they will see in the edit."""

    def __init__(self, runner: Runner, fit: list[Group], tune: list[Group], on: On, seed: int) -> None:
        self._runner, self._on, self._seed = runner, on, seed
        self._open_on_replies = 0  # layers
        fit, tune = _leading(fit, 1.0), _leading(tune, 0.25)
        self._fit = [_Sampled(runner, group, on, 1 / len(fit)) for group in fit]
        self._tune = [_Sampled(runner, group, on, 1 / len(tune) / 2) for group in tune]

    def find_starts(self, layers: list[int], scratch: Path) -> dict[int, Start]:
        """For those of `layers` whose gate beats chance. Each is kept in `scratch` once found."""
        runner, costs = self._runner, {}
        files = {index: scratch / f"start-{index}.pt" for index in layers}
        if not files[layers[-1]].exists() and Region.CALL not in self._on:
            costs = tool_costs(runner, [sampled.group for sampled in self._fit], layers[0], self._seed)

        starts: dict[int, Start] = {}
        with progress("gates", runner.depth) as tick:
            for index in runner.layers():
                if index in files:
                    if not files[index].exists():
                        self._fit_start(index, costs.get(index)).save(files[index])
                    start = Start.load(files[index], runner.weights.placement.devices[index])
                    if start.gate_auc >= CHANCE_AUC:
                        starts[index] = start
                self._pass_layer(index, {layer: start.removal for layer, start in starts.items()})
                tick(1)
        if not starts:
            raise CheckFailed("no layer can tell ON tokens from the rest on the tuning tasks; give more varied traces")
        if self._open_on_replies:
            say(f"note: {self._open_on_replies} of {len(layers)} gates cannot tell a thought from its words in a reply")
        return starts

    def _pass_layer(self, index: int, removed: dict[int, Neuron]) -> None:
        for sampled in self._fit + self._tune:
            sampled.group.pass_layer(self._runner, index, sampled.stream, removed, sampled.rehearsed)
            sampled.rehearsed = None
            if self._runner.spill.is_crowded:
                sampled.group.forget_constants()

    def _rehearse(self, index: int, groups: list[_Sampled]) -> _Evidence:
        """Look into a layer without moving the streams."""
        evidence = _Evidence()
        for sampled in groups:
            keys = TreeKeys(sampled.group.tree)
            self._runner.step(index, sampled.stream, watch=partial(evidence.add, sampled), rehearse=True, keys=keys)
            sampled.rehearsed = Spillable(self._runner.spill, keys.pairs)
        return evidence

    def _fit_start(self, index: int, tool_cost: torch.Tensor | None) -> Start:
        fit, held_out = self._rehearse(index, self._fit), self._rehearse(index, self._tune)
        on, off = torch.cat(fit.on), torch.cat(fit.off)
        whitening = Whitening.of(torch.cat([on, off[_evenly(np.arange(len(off)), len(on))]]))
        gate = _gate_against_replies(fit, torch.cat(held_out.on), whitening)
        if gate is None:
            gate = fit_gate(on, off, whitening)
            self._open_on_replies += any(map(len, fit.contrasts))
        else:
            off = torch.cat([off, *fit.contrasts])
        auc = _auc(gate, torch.cat(held_out.on), torch.cat(held_out.off))

        columns = self._runner.matrices(index)[2]
        squares = [rows.float().square().sum(0) for rows in columns.split(256)]  # a norm down columns is far slower
        neuron = _cheapest(fit.loudness * torch.stack(squares).sum(0), tool_cost)
        old_column = torch.nn.functional.normalize(columns[:, neuron].float(), dim=0)
        gauge = _evenly(np.arange(len(on)), GAUGE_TOKENS)
        guards = off[(off @ gate).topk(min(GUARD_TOKENS, len(off))).indices].bfloat16()
        return Start(neuron, old_column, gate, auc, whitening, on[gauge], torch.cat(fit.on_rms)[gauge], guards)


def _auc(gate: torch.Tensor, on: torch.Tensor, off: torch.Tensor) -> float:
    scores = (torch.cat([on, off]) @ gate).cpu().numpy()
    return float(roc_auc(scores, np.arange(len(scores)) < len(on)))


def _gate_against_replies(fit: _Evidence, unseen_on: torch.Tensor, whitening: Whitening) -> torch.Tensor | None:
    """A gate that is also shut on a thought's words in a reply, if this layer shows where they stand.

    If it does not, trying would only weaken the gate on thoughts.
    """
    shown, unseen = torch.cat(fit.contrasts).tensor_split([sum(map(len, fit.contrasts)) * 3 // 4])
    if not len(shown):
        return None
    gate = fit_gate(torch.cat(fit.on), torch.cat([*fit.off, shown]), whitening)
    return gate if _auc(gate, unseen_on, unseen) >= TOLD_APART_AUC else None


def _cheapest(writes: torch.Tensor, tool_cost: torch.Tensor | None) -> int:
    """The neuron whose loss costs least. A loud one is never trusted, since a gradient misses what saturates."""
    if tool_cost is None:
        return int(writes.argmin())
    return int(tool_cost.masked_fill(writes > writes.median(), torch.inf).argmin())
