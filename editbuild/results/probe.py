"""What `probe` returns. Intervals are 95%, over tasks, and None where there are too few."""

from typing import NotRequired, TypedDict

from editbuild.results.decisions import Decisions, Judgement, Share


class InstructionEffect(TypedDict):
    """KL(teacher || plain) per ON token, beside the KL that rounding alone causes."""

    kl: float
    kl_interval: list[float] | None
    floor: float
    moves_model: bool


class RegionFigures(TypedDict):
    """How far an adapter moves the plain model in one region."""

    positions: int
    flips: int
    kl: float
    kl_interval: list[float] | None
    flip_rate: float
    flip_rate_interval: list[float] | None
    floor: float


class ArmFigures(TypedDict):
    """The edit's figures, or the control's."""

    recovered: float
    interval: list[float] | None
    cosine: float
    regions: dict[str, RegionFigures]


class MarkerChances(TypedDict):
    """The mean probability of a protocol marker where the stored text has it."""

    count: int
    plain: float
    prompted: float
    edit: float
    control: float


class LayerGate(TypedDict):
    """One new neuron: how well its gate tells ON from OFF, and its mean activation on each."""

    layer: int
    auc: float
    on: float
    off: float
    ratio: float
    ratio_to_calls: float | None


class MedianGate(TypedDict):
    """The median over layers."""

    auc: float
    ratio: float
    ratio_to_calls: NotRequired[float]


class SyntaxCheck(TypedDict):
    """Whether the edit changes syntax that the instruction leaves alone."""

    ran: bool
    tokens: int  # syntax and tool-call tokens of which the plain model is sure, and which the teacher keeps
    call_tokens: int  # those of them in tool calls
    flips: int
    markers: list[str]  # the protocol markers that are likely enough to check
    harm: str | None


class ArmDecisions(TypedDict):
    """Each arm against the teacher, who by definition makes every decision."""

    plain: Decisions
    edit: Decisions
    control: Decisions


SETTINGS = {
    "long_text": "after long text",
    "later_turn": "in a later turn",
    "other_system": "under another system prompt",
}


class SettingFigures(TypedDict):
    """The edit on some test tasks in other surroundings, and on the same tasks as they were given."""

    tokens: int  # of the mean prompt there
    kept: Share  # as `kept_weighted` in `Decisions`
    kept_as_given: Share


class Shifts(TypedDict):
    """How the adapters move the model's distribution. Every release has stored these."""

    instruction: InstructionEffect
    dtype: str
    tasks: int
    on_positions: int
    edit: ArmFigures
    control: ArmFigures
    protocol: dict[str, MarkerChances]
    gate: MedianGate
    layers: list[LayerGate]


class ProbeFigures(Shifts):
    """All that the verdict follows from."""

    decisions: ArmDecisions
    settings: dict[str, SettingFigures]  # by the keys of SETTINGS; empty if the build holds no such variants
    syntax: SyntaxCheck
    tokens_saved: int


class ProbeResult(Judgement, ProbeFigures):
    """The verdict and its figures. It quotes no trace."""


class SampleToken(TypedDict):
    """One token, with the new neurons' activation as a share of its mean on ON tokens."""

    text: str
    on: bool
    gate: float


class Piece(TypedDict):
    """A stretch of a stored answer. The other keys are None unless it is one token at which a decision falls."""

    text: str
    wanted: str | None  # the teacher's choice
    edit: str | None  # what the edit writes instead, if it misses
    plain: str | None  # the same for the plain model


class MarkedAnswer(TypedDict):
    """A held-out answer, with its decisions marked."""

    prompt: str
    misses: int
    carried: bool
    plain_misses: int
    plain_carried: bool
    pieces: list[Piece]


class ProbeEvidence(ProbeResult):
    """What is stored with the build: the result, and the excerpts that the report shows."""

    sample: list[SampleToken]
    answers: list[MarkedAnswer]


class EarlierProbeEvidence(Shifts):
    """What 0.2.0 stored. Its verdict is left out, because it said only that the edit beat its control."""

    sample: list[SampleToken]
