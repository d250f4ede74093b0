"""Does an arm make the choices that the instruction causes? Read off one teacher-forced pass.

A decision comes from the teacher's distribution at a position, never from the token that is stored next. There are
two kinds:

caused   the teacher is sure of a token that the plain model finds unlikely, or its top token owes nearly all to the
         instruction, or it rejects the plain model's choice. The last covers a style, in which many words would do but
         the plain model's would not.
settled  the teacher would probably have written exactly the text so far, so the wording is not free. This covers the
         end of a label, which even the plain model may guess once it is shown the beginning.

Not every miss spoils an answer. A label or a copied number is wrong after one, while a poem is still a poem with
another word in it. `is_carried` tells these apart by how free the teacher itself was.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch

SURE = 0.5  # the teacher's probability of its top token
UNLIKELY = 0.1  # the plain model's probability of that token
LIKELY, LIFT = 0.2, 20  # the same for a teacher that is not sure, and how many times the plain model's it must be
SETTLED = 0.1  # the teacher's probability of the text so far
REJECTED = 0.1  # the teacher's probability of another token, as a share of that of its top token
CLOSED = 0.01  # the teacher's probability of a whole thought, reply or call, from which its wording is not free
FIRM = 0.8  # the teacher's probability of a caused decision that even free wording must keep
LEAST_KEPT = 0.5  # the share of an answer's caused decisions, by weight, that free wording must keep
TOKENS_PER_SLIP = 128  # a long answer may miss one firm decision in so many tokens


@dataclass(frozen=True)
class Choices:
    """What the teacher wants and what one arm picks. Each array is [positions], and chances are log-probabilities."""

    wanted: np.ndarray  # the teacher's top token
    picked: np.ndarray  # the arm's top token
    teacher_of_wanted: np.ndarray
    plain_of_wanted: np.ndarray
    teacher_of_picked: np.ndarray
    plain_of_picked: np.ndarray
    teacher_of_stored: np.ndarray
    plain_of_stored: np.ndarray
    teacher_of_plain_pick: np.ndarray

    def at(self, rows: np.ndarray) -> "Choices":
        """Only these positions."""
        return Choices(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence["Choices"]) -> "Choices":
        """The positions of all parts, in order."""
        columns = []
        for field in fields(cls):
            columns.append(np.concatenate([getattr(part, field.name) for part in parts]))
        return cls(*columns)

    @property
    def sure(self) -> np.ndarray:
        """Where the teacher is sure of its top token."""
        return self.teacher_of_wanted >= np.log(SURE)

    @property
    def dictated(self) -> np.ndarray:
        """Where the instruction calls for one token."""
        return self.sure & (self.plain_of_wanted < np.log(UNLIKELY))

    @property
    def lifted(self) -> np.ndarray:
        """Where the teacher's top token, sure or not, is there only because of the instruction."""
        is_likely = self.teacher_of_wanted >= np.log(LIKELY)
        return is_likely & (self.teacher_of_wanted - self.plain_of_wanted >= np.log(LIFT))

    @property
    def caused(self) -> np.ndarray:
        """Where the instruction causes a decision."""
        return self.dictated | self.lifted | (self.teacher_of_plain_pick - self.teacher_of_wanted < np.log(REJECTED))

    @property
    def weights(self) -> np.ndarray:
        """How much of each caused decision is the instruction's doing: log(teacher / plain). Elsewhere 0."""
        return np.where(self.caused, np.clip(self.teacher_of_wanted - self.plain_of_wanted, 1, 100), 0)

    @property
    def rejected(self) -> np.ndarray:
        """Where the arm picks a token that the teacher would hardly write, or goes against a lifted one."""
        goes_against = self.lifted & (self.teacher_of_picked < self.plain_of_picked)
        return goes_against | (self.teacher_of_picked - self.teacher_of_wanted < np.log(REJECTED))

    @property
    def departs(self) -> np.ndarray:
        """Where the arm leaves the teacher. An unsure teacher accepts any token that it does not reject."""
        return np.where(self.sure, self.picked != self.wanted, self.rejected)


def read_choices(teacher: torch.Tensor, plain: torch.Tensor, arm: torch.Tensor, stored: torch.Tensor) -> Choices:
    """From three sets of log-probabilities [positions, vocabulary], and the token stored next [positions]."""

    def chance(log_probabilities: torch.Tensor, tokens: torch.Tensor) -> np.ndarray:
        tokens = tokens.to(log_probabilities.device, torch.long)
        return log_probabilities.gather(1, tokens[:, None])[:, 0].cpu().double().numpy()

    wanted, picked = teacher.argmax(-1), arm.argmax(-1)
    return Choices(
        wanted=wanted.cpu().numpy(),
        picked=picked.cpu().numpy(),
        teacher_of_wanted=chance(teacher, wanted),
        plain_of_wanted=chance(plain, wanted),
        teacher_of_picked=chance(teacher, picked),
        plain_of_picked=chance(plain, picked),
        teacher_of_stored=chance(teacher, stored),
        plain_of_stored=chance(plain, stored),
        teacher_of_plain_pick=chance(teacher, plain.argmax(-1)),
    )


def _parts(regions: np.ndarray) -> list[np.ndarray]:
    """The positions of each thought, reply or call. A reply can be settled after a free thought."""
    return np.split(np.arange(len(regions)), np.flatnonzero(regions[1:] != regions[:-1]) + 1)


def _settled(answer: Choices, regions: np.ndarray) -> np.ndarray:
    settled = np.ones(len(regions), bool)
    for part in _parts(regions):
        settled[part[1:]] = np.cumsum(answer.teacher_of_stored[part[:-1]]) >= np.log(SETTLED)
    return settled


def misses_of(answer: Choices, regions: np.ndarray) -> np.ndarray:
    """[positions] where the arm does not make a decision of one answer, whose `regions` are [positions]."""
    return (answer.caused | _settled(answer, regions)) & answer.departs


def is_carried(answer: Choices, regions: np.ndarray) -> bool:
    """Whether the arm's misses leave one answer what the instruction asks for."""
    missed = misses_of(answer, regions)
    for part in _parts(regions):
        closed = answer.teacher_of_stored[part].sum() >= np.log(CLOSED)
        if closed and missed[part].any():
            return False

    caused_misses = missed & answer.caused
    if (caused_misses & answer.rejected & _settled(answer, regions)).any():  # such as a label before its explanation
        return False
    firm_misses = caused_misses & (answer.teacher_of_wanted >= np.log(FIRM))
    if firm_misses.sum() > len(regions) // TOKENS_PER_SLIP:
        return False
    return bool(answer.weights[~missed].sum() >= LEAST_KEPT * answer.weights.sum())
