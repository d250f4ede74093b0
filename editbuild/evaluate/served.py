"""Is the adapter live on a server? It must move the output, and move it as it does locally."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from scipy import special

from editbuild.builds.evidence import held_out
from editbuild.builds.folder import ARMS
from editbuild.builds.manifest import Manifest, read_manifest
from editbuild.errors import InputError
from editbuild.evaluate.agreement import Shift, Top, agreement, shift_at
from editbuild.evaluate.arms import Model, Tokenizer, load_arms
from editbuild.evaluate.client import TOP_K, Server
from editbuild.evaluate.points import Point, decision_points, local_answers
from editbuild.models.runner import Runner
from editbuild.progress import progress
from editbuild.recipe.settings import Precision
from editbuild.report.recording import record
from editbuild.results.served import Movement, ServedAdapter, ServedResult, ServedRun, ServedVerdict
from editbuild.scoring.intervals import sign_test

POINTS_PER_KIND = 32
FEWEST_POINTS = 8
SIGNIFICANCE = 0.01
_INDISTINGUISHABLE = 1e-9
_RUNS = {"zero": "zero", "edit": "edit", "control": "control", "noise": "zero"}  # and the adapter that each asks


def probe_server(
    build: str | Path,
    url: str,
    concurrency: int = 4,
    timeout: float = 120.0,
    points: int = POINTS_PER_KIND,
    model: Model = None,
    tokenizer: Tokenizer = None,
    dtype: Precision = "float32",
) -> ServedResult:
    """Score a running vLLM against the local model, and add the result to the build's report."""
    build = Path(build)
    manifest = read_manifest(build)
    dataset = held_out(build, manifest)
    examples, on = dataset.part("test"), dataset.info.on
    shifts: dict[str, list[Shift]] = {"edit": [], "control": []}
    with closing(Server(url, timeout)) as server:
        names, longest = _names(server, manifest)
        chosen = decision_points(examples, on, longest, points)
        if len(chosen) < FEWEST_POINTS:
            raise InputError(
                f"only {len(chosen)} held-out decision points fit the server's context, and {FEWEST_POINTS} are needed"
            )
        answers = _ask(server, names, chosen, concurrency)
    with load_arms(build, manifest, model, tokenizer, dtype) as arms:
        for index, local in local_answers(arms, Runner(arms.weights, build / "inputs"), examples, chosen):
            if any(max(run[index]) >= len(local["zero"]) for run in answers.values()):
                raise InputError(f"server {server.name} runs another model: it names tokens that this one lacks")
            for arm, own in shifts.items():
                own.append(shift_at(answers[arm][index], answers["zero"][index], local[arm], local["zero"]))

    edit, control = (_adapter(chosen, answers, arm, shifts[arm]) for arm in ("edit", "control"))
    verdict, reason = _judge({names["edit"]: edit, names["control"]: control})
    result = ServedResult(
        verdict=verdict,
        reason=reason,
        live=verdict == "live",
        points=len(chosen),
        estimate=f"top-{TOP_K}",
        names=names,
        calls_past_context=sum(len(example.plain) >= longest for example in examples),
        edit=edit,
        control=control,
        noise=_run(chosen, answers["zero"], answers["noise"]),
    )
    record(build, manifest, "served", result)
    return result


def top_k_divergence(reference: Top, other: Top) -> float:
    """KL over the reference's top tokens and one bucket for the rest.

    A token that the other side does not list gets the most that it could have had, so this is an estimate.
    """
    unlisted = max(1 - sum(map(math.exp, other.values())), 1e-12) / max(len(reference.keys() - other.keys()), 1)
    bound = min(math.exp(min(other.values())), unlisted)
    ours, theirs = np.exp(list(reference.values())), []
    for token, chance in zip(reference, ours):
        theirs.append(math.exp(other[token]) if token in other else min(bound, chance))
    return max(float(special.rel_entr(_with_rest(ours), _with_rest(np.array(theirs))).sum()), 0.0)


def _with_rest(chances: np.ndarray) -> np.ndarray:
    whole = np.maximum(np.append(chances, 1 - chances.sum()), 1e-7)
    return whole / whole.sum()


def is_active(moved: np.ndarray, noise: np.ndarray) -> bool:
    """A sign test on KL [points]: does the adapter move the server further than asking twice does?"""
    further = int((moved - noise > _INDISTINGUISHABLE).sum())
    nearer = int((noise - moved > _INDISTINGUISHABLE).sum())
    return sign_test(further, nearer) < SIGNIFICANCE


def _names(server: Server, manifest: Manifest) -> tuple[dict[str, str], int]:
    """The name under which each adapter is served, and the shortest context."""
    served = server.models()
    names, missing = {}, []
    for arm in ARMS:
        hashed = manifest.served_name(arm)
        names[arm] = hashed if hashed in served else arm
        if names[arm] not in served:
            missing.append(hashed)
    if missing:
        raise InputError(
            f"server {server.name} does not serve {', '.join(missing)}; start it with the line that build prints"
        )
    return names, min(filter(None, served.values()), default=2**31)


def _ask(server: Server, names: dict[str, str], points: list[Point], concurrency: int) -> dict[str, list[Top]]:
    answers: dict[str, list[Top]] = {run: [] for run in _RUNS}
    prompts = [list(point.tokens) for point in points]
    pool = ThreadPoolExecutor(concurrency)
    try:
        with progress("server", len(_RUNS) * len(points)) as tick:
            for run, arm in _RUNS.items():
                for answer in pool.map(partial(server.next_token, names[arm]), prompts):
                    answers[run].append(answer)
                    tick(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return answers


def _divergences(zero: list[Top], other: list[Top]) -> np.ndarray:
    return np.array(list(map(top_k_divergence, zero, other)))


def _likeliest(top: Top) -> int:
    return max(top, key=top.__getitem__)


def _run(points: list[Point], zero: list[Top], other: list[Top]) -> ServedRun:
    kl = _divergences(zero, other)
    flips = np.not_equal(list(map(_likeliest, zero)), list(map(_likeliest, other)))
    kinds = np.array([point.kind for point in points])

    def movement(rows: np.ndarray | slice) -> Movement:
        own = kl[rows]
        return Movement(
            points=len(own), mean_kl=float(own.mean()), max_kl=float(own.max()), flips=int(flips[rows].sum())
        )

    return ServedRun(
        **movement(slice(None)),
        boundary_flips=int(flips[np.char.startswith(kinds, "start")].sum()),
        kinds={kind: movement(kinds == kind) for kind in dict.fromkeys(kinds.tolist())},
    )


def _adapter(points: list[Point], answers: dict[str, list[Top]], arm: str, shifts: list[Shift]) -> ServedAdapter:
    zero = answers["zero"]
    active = is_active(_divergences(zero, answers[arm]), _divergences(zero, answers["noise"]))
    return ServedAdapter(**_run(points, zero, answers[arm]), active=active, agreement=agreement(shifts))


def _judge(adapters: dict[str, ServedAdapter]) -> tuple[ServedVerdict, str]:
    """From the edit and then the control, by served name. A control's shift may be too small to confirm."""
    if inactive := [name for name, adapter in adapters.items() if not adapter["active"]]:
        return "inactive", f"no further from the zero adapter than the server's own noise: {', '.join(inactive)}"
    agrees = {name: adapter["agreement"]["agrees"] for name, adapter in adapters.items()}
    if differing := [name for name in agrees if agrees[name] is False]:
        return "differs", (
            f"the served shift is not the local one: {', '.join(differing)}; "
            "check the adapter's path and scale, and the base model"
        )
    if next(iter(agrees.values())) is None:
        return "unconfirmed", (
            "the served zero adapter is too far from the local model to tell whose shift this is; "
            "serve the model that was built for, at a higher precision"
        )
    return "live", "the server shifts the output as the adapters do locally"
