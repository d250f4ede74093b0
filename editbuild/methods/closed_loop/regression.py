"""Fitting one neuron to the error that is left in the stream, without gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.edit import Figures, Layer, Neuron
from editbuild.methods.channels import channel_spread
from editbuild.methods.gates import CHANCE_AUC, folds_by_task
from editbuild.methods.layernorm import invert_gain
from editbuild.methods.reliability import reliability
from editbuild.scoring.auc import roc_auc

GATE_RIDGE, UP_RIDGE = 0.2, 1.0  # per channel, in tokens of average energy
GATE_REFITS = 6
LEAK_WEIGHT = 16.0
POWER_STEPS = 30
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Evidence:
    """Sampled tokens at one layer of the stream as edited so far."""

    inputs: torch.Tensor  # [tokens, hidden] of the MLP
    mlp_rms: torch.Tensor  # [tokens]
    on: torch.Tensor  # [tokens]
    tasks: np.ndarray  # [tokens]
    error: torch.Tensor  # [ON tokens, hidden] the teacher's output less this layer's
    importance: torch.Tensor  # [ON tokens], averaging 1
    channel_weights: torch.Tensor  # [hidden] how much an error counts in each channel


def _moments(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """[hidden, hidden] the weighted sum of the rows' outer products."""
    total = rows.new_zeros(rows.shape[1], rows.shape[1])
    for some in weights.nonzero()[:, 0].split(_ROWS_AT_ONCE):
        total.addmm_((rows[some] * weights[some, None]).T, rows[some])
    return total


def _factor(moments: torch.Tensor, ridge: float, tokens: int) -> torch.Tensor:
    """Cholesky factor, with a ridge that grows as channels outnumber tokens."""
    system = (moments.cpu() if moments.device.type == "mps" else moments).double()  # MPS has no float64
    system.diagonal().add_(ridge * system.trace() / tokens + 1e-30)
    return torch.linalg.cholesky(system)


def _solve(factor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    lower = torch.linalg.solve_triangular(factor, target.to(factor.device).double()[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.T, lower, upper=True)[:, 0].float().to(target.device)


def _gate(inputs: torch.Tensor, evidence: Evidence) -> tuple[torch.Tensor, float]:
    """A one-sided ridge: refits drop the OFF tokens that are already shut. Also the AUC on tasks left out of a fit."""
    on = evidence.on
    balanced, sign = torch.where(on, 0.5 / on.sum(), 0.5 / (~on).sum()), 2.0 * on - 1
    balanced[on] *= evidence.importance
    held = torch.from_numpy(folds_by_task(evidence.tasks) == 0).to(on.device)
    moments, weights = torch.zeros(inputs.shape[1], inputs.shape[1], device=on.device), 0 * balanced

    def fit(new: torch.Tensor) -> torch.Tensor:
        nonlocal weights
        moments.add_(_moments(inputs, new - weights))
        weights = new
        return _solve(_factor(moments, GATE_RIDGE, len(on)), (weights * sign) @ inputs)

    scores, labels = (inputs[held] @ fit(balanced * ~held)).cpu().numpy(), on[held].cpu().numpy()
    auc = roc_auc(scores, labels) if 0 < labels.sum() < len(labels) else 0.5
    row = fit(balanced)
    for _ in range(GATE_REFITS):
        row = fit(balanced * torch.where(on, 1.0, LEAK_WEIGHT * (inputs @ row > -1)))
    return row / (inputs[on] @ row).mean().clamp_min(0.02), auc


def _up(features: torch.Tensor, evidence: Evidence) -> torch.Tensor:
    """Rank-one reduced-rank regression: the reading that best predicts the error on ON tokens, and zero elsewhere."""
    on, error = evidence.on, evidence.error
    weights = torch.where(on, 0.0, on.sum() / (~on).sum()).masked_scatter(on, evidence.importance)
    factor = _factor(_moments(features, weights), UP_RIDGE, int(on.sum()))
    active = features[on] * evidence.importance[:, None]
    reading = torch.ones(len(error), device=on.device)
    for _ in range(POWER_STEPS):
        direction = (reading * evidence.importance) @ error * evidence.channel_weights
        row = _solve(factor, (error @ direction) @ active)
        reading = (features @ row)[on]
        size = reading.square().mean().sqrt().clamp_min(1e-30)
        row, reading = row / size, reading / size
    return row


def _wanted_write(evidence: Evidence, reading: torch.Tensor) -> tuple[np.ndarray, float]:
    """[hidden] the least-squares write per unit of `reading` [ON tokens], shrunk by `rho`; and `rho`."""
    odd = torch.from_numpy(evidence.tasks % 2 == 1).to(evidence.on.device)[evidence.on]
    pulls = torch.stack([odd, ~odd]) * reading * evidence.importance  # [2, ON tokens], for each half of the tasks
    halves = (pulls @ evidence.error).cpu().double().numpy()
    rho = reliability(halves * evidence.channel_weights.sqrt().cpu().numpy())
    return rho * halves.sum(0) / max(float(pulls.sum(0) @ reading), 1e-30), rho


def fit_neuron(
    evidence: Evidence,
    layer: Layer,
    nonlinearity: Callable[[torch.Tensor], torch.Tensor],
    target: float,
    eta_max: float,
) -> tuple[Neuron[torch.Tensor], Figures]:
    """Fit the gate row, then the up row, then the column. `target` is the gate's mean input on ON tokens."""
    spread = channel_spread(evidence.inputs)
    inputs, on = evidence.inputs / spread, evidence.on
    gate, auc = _gate(inputs, evidence)

    # A post-MLP norm divides each token's write by rms(m).
    reach = torch.ones_like(evidence.mlp_rms) if layer.gain is None else 1 / evidence.mlp_rms
    features = inputs * (nonlinearity(inputs @ gate * target) * reach)[:, None]
    up = _up(features, evidence)
    reading = (features @ up)[on]

    want, rho = _wanted_write(evidence, reading)
    if auc < CHANCE_AUC:
        want = np.zeros_like(want)
    down = torch.tensor(invert_gain(want / layer.scalar, layer.gain), dtype=torch.float32)
    old = torch.nn.functional.normalize(torch.tensor(layer.old.down, dtype=torch.float32), dim=0)
    down -= old * (old @ down)

    eta = float((reading / reach[on] / evidence.mlp_rms[on]).abs().mean()) * float(down.square().mean().sqrt())
    if layer.gain is not None and eta > eta_max:
        down, eta = down * (eta_max / eta), eta_max
    figures = Figures(gate_auc=auc, rho=rho, eta=eta)
    return Neuron(layer.old.index, gate * target / spread, up / spread, down), figures
