"""The held-out text that is stored beside the probe's figures."""

from itertools import groupby

import numpy as np

from editbuild.evaluate.arms import Tokenizer
from editbuild.evaluate.measure import Columns
from editbuild.results.probe import MarkedAnswer, Piece, SampleToken
from editbuild.scoring.answers import Answer
from editbuild.scoring.judge import Batch
from editbuild.traces.examples import On

ANSWERS_KEPT = 8
_PROMPT_TOKENS, _PROMPT_CHARS = 256, 400
_BEFORE, _AFTER = 60, 300  # tokens around the place of interest


def gate_sample(batch: Batch, gates: Columns, on: On, tokenizer: Tokenizer) -> list[SampleToken]:
    """Part of the batch's first call that has ON tokens, if any has."""
    for example, path in zip(batch.examples, batch.plain.paths):
        active = on.covers(example.regions)
        if not active.any():
            continue
        strengths = np.abs([values[path] for key, values in gates.items() if key.startswith("activation")])
        usual = np.maximum(strengths[:, active].mean(1, keepdims=True), 1e-12)
        shares = np.median(strengths / usual, axis=0)
        sample = []
        for at in _around(active):
            text = tokenizer.decode(example.plain[at])
            sample.append(SampleToken(text=text, on=bool(active[at]), gate=round(float(shares[at]), 3)))
        return sample
    return []


def worst_answers(edit: list[Answer], plain: list[Answer], tokenizer: Tokenizer) -> list[MarkedAnswer]:
    """Those that the edit spoils, then those with most misses, then those that the instruction changes most."""
    ranks = [(answer.carried, -answer.missed.sum(), -answer.choices.caused.sum()) for answer in edit]
    kept = sorted(range(len(edit)), key=ranks.__getitem__)[:ANSWERS_KEPT]
    marked = []
    for number, prompt in zip(kept, _prompts([edit[number] for number in kept], tokenizer)):
        marked.append(
            MarkedAnswer(
                prompt=prompt,
                misses=int(edit[number].missed.sum()),
                carried=edit[number].carried,
                plain_misses=int(plain[number].missed.sum()),
                plain_carried=plain[number].carried,
                pieces=_pieces(edit[number], plain[number], tokenizer),
            )
        )
    return marked


def _around(mask: np.ndarray) -> range:
    first = int(mask.argmax())
    return range(max(0, first - _BEFORE), min(len(mask), first + _AFTER))


def _prompts(answers: list[Answer], tokenizer: Tokenizer) -> list[str]:
    """The end of each prompt, without the lines that all begin or end with: those are the template's."""
    texts = []
    for answer in answers:
        tokens = answer.example.plain[: answer.start + 1][-_PROMPT_TOKENS:]
        texts.append(tokenizer.decode(tokens, skip_special_tokens=True).split("\n"))
    for end in (0, -1):
        while len(texts) > 1 and all(len(lines) > 1 and lines[end] == texts[0][end] for lines in texts):
            for lines in texts:
                lines.pop(end)
    prompts = []
    for lines in texts:
        own = "\n".join(lines).strip()
        prompts.append(own if len(own) <= _PROMPT_CHARS else "…" + own[-_PROMPT_CHARS:])
    return prompts


def _pieces(edit: Answer, plain: Answer, tokenizer: Tokenizer) -> list[Piece]:
    tokens = edit.example.plain[edit.start + 1 :]
    edit_missed, plain_missed = edit.missed, plain.missed
    decisive = edit.choices.caused | edit_missed | plain_missed
    pieces = []
    for is_decision, run in groupby(_around(edit_missed), key=lambda at: decisive[at]):
        if not is_decision:  # decoded together, since one character may span several tokens
            pieces.append(Piece(text=tokenizer.decode(tokens[list(run)]), wanted=None, edit=None, plain=None))
            continue
        for at in run:
            pieces.append(
                Piece(
                    text=tokenizer.decode(tokens[at]),
                    wanted=tokenizer.decode(edit.choices.wanted[at]),
                    edit=tokenizer.decode(edit.choices.picked[at]) if edit_missed[at] else None,
                    plain=tokenizer.decode(plain.choices.picked[at]) if plain_missed[at] else None,
                )
            )
    return pieces
