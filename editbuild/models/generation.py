"""Seeded free generation through the layer runner. What prompts share runs once, and weights may be streamed."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from editbuild.models.decoding import DecodingKeys, Slots, filling_holes
from editbuild.models.head import Head
from editbuild.models.runner import Runner, Stream
from editbuild.models.tree import common_prefix, grow_tree
from editbuild.models.tree_attention import TreeKeys
from editbuild.progress import Tick, progress
from editbuild.storage.files import digest
from editbuild.traces.chat import Chat

TOP_K = 40
BATCH_PROMPTS = 256
BATCH_TOKENS = 2**15


@dataclass(frozen=True)
class Sampling:
    """How to write. A temperature of 0 is greedy."""

    new_tokens: int
    temperature: float = 0.0
    seed: int = 0
    most_tokens: int = 0
    """If above `new_tokens`, a falling share of the unfinished rows goes on up to here."""
    enough_ended: float = 1.0
    """A batch stops once this share of its rows has ended, so that one rambler does not hold up the rest."""

    def most_rows(self, step: int, batch: int) -> int:
        """How many rows of a batch may go on after `step` tokens."""
        if step < self.new_tokens:
            return batch
        return int(batch * (self.new_tokens / step) ** 2) if step < self.most_tokens else 0


@dataclass(frozen=True)
class Written:
    """What followed one prompt."""

    text: str  # with the marker that ended it
    tokens: np.ndarray  # [tokens]
    states: torch.Tensor  # [tokens, hidden] the final state that chose each token


def stop_tokens(runner: Runner, chat: Chat) -> set[int]:
    """The tokens that end a completion."""
    stops = {chat.tokenizer.eos_token_id}
    for config in (runner.weights.model.config, runner.weights.checkpoint.generation_config):
        configured = getattr(config, "eos_token_id", None)
        stops.update(configured if isinstance(configured, list) else [configured])
    for marker in (chat.markers.end_turn, chat.markers.call_close):
        ids = chat.encode(marker or "")[0].tolist()
        if len(ids) == 1:
            stops.add(ids[0])
    return stops - {None}


def _batches(prompts: list[np.ndarray], new_tokens: int) -> list[list[int]]:
    """Prompts of like length, as many as fit beside their common prefix."""
    batches: list[list[int]] = []
    shared = 0
    for number in sorted(range(len(prompts)), key=lambda n: len(prompts[n])):
        if batches:
            shared = min(shared, common_prefix(prompts[batches[-1][0]], prompts[number]))
            rows = len(batches[-1]) + 1
            if rows <= BATCH_PROMPTS and rows * (len(prompts[number]) - shared + new_tokens) <= BATCH_TOKENS:
                batches[-1].append(number)
                continue
        batches.append([number])
        shared = len(prompts[number])
    return batches


class _Rows:
    """The rows of a batch that are still being written, with the final state of each one's last token."""

    def __init__(self, runner: Runner, prompts: list[np.ndarray], tick: Tick) -> None:
        self.runner, self.tree = runner, grow_tree(prompts)
        self.slots, self.keys = Slots.of(self.tree), []
        self.numbers = np.arange(len(prompts))
        self.next_positions = np.array([len(prompt) for prompt in prompts])
        stream = runner.open(self.tree)
        for index in runner.layers():
            prompt_keys = TreeKeys(self.tree)
            runner.step(index, stream, keys=prompt_keys)
            self.keys.append(DecodingKeys(self.slots, prompt_keys, runner.spill))
            tick(len(prompts) / runner.depth / 2)
        self.states = stream.rows(np.array([path[-1] for path in self.tree.paths]))

    def advance(self, tokens: np.ndarray, going_on: np.ndarray) -> None:
        """Append one of `tokens` to each row, and keep only the rows listed in `going_on`."""
        if len(going_on) < len(self.numbers):
            going_on = filling_holes(going_on)
            self.numbers, self.next_positions = self.numbers[going_on], self.next_positions[going_on]
            self.slots.positions = self.slots.positions[going_on]
            for keys in self.keys:
                keys.keep(going_on)
        self.slots.positions = torch.cat([self.slots.positions, torch.tensor(self.next_positions)[:, None]], dim=1)
        stream = Stream(self.tree, self.runner.embed(tokens[going_on], self.next_positions))
        for index in self.runner.layers():
            self.runner.step(index, stream, keys=self.keys[index])
        self.states, self.next_positions = stream.rows(np.arange(len(self.numbers))), self.next_positions + 1


def _choose(logits: torch.Tensor, temperature: float, noises: list[torch.Generator]) -> np.ndarray:
    """Top-k sampling by Gumbel noise with a stream per prompt, so that the batch does not change the draw."""
    if not temperature:
        return logits.argmax(-1).cpu().numpy()
    top, tokens = logits.topk(min(TOP_K, logits.shape[1]))
    noise = torch.stack([torch.empty(top.shape[1]).exponential_(generator=source) for source in noises])
    choices = (top.cpu() - temperature * noise.log()).argmax(-1, keepdim=True)
    return tokens.cpu().gather(1, choices)[:, 0].numpy()


def _seeds(prompts: Sequence[str], seed: int) -> np.ndarray:
    seeds, repeats = [], Counter[str]()
    for prompt in prompts:
        seeds.append(int(digest(seed, prompt)[:15], 16) + repeats[prompt])
        repeats[prompt] += 1
    return np.array(seeds)


class _Writer:
    """Writes batches, and collects what each prompt gets."""

    def __init__(self, runner: Runner, chat: Chat, prompts: Sequence[str], sampling: Sampling) -> None:
        self.runner, self.sampling = runner, sampling
        self.head, self.stops = Head(runner.weights, runner.weights.dtype), stop_tokens(runner, chat)
        self.suppressed = list(runner.weights.checkpoint.generation_config.suppress_tokens or [])
        self.prompts = [chat.encode(prompt)[0] for prompt in prompts]
        self.seeds = _seeds(prompts, sampling.seed)
        self.noises = [torch.Generator().manual_seed(int(seed)) for seed in self.seeds]
        self.tokens: list[list[int]] = [[] for _ in prompts]
        self.states: list[list[torch.Tensor]] = [[] for _ in prompts]

    def write_batch(self, batch: list[int], tick: Tick) -> None:
        """`tick` gets 1 for each prompt: half for reading it, and half as its completion grows."""
        rows = _Rows(self.runner, [self.prompts[number] for number in batch], tick)
        reported = 0.0
        for step in itertools.count(1):
            numbers = np.array(batch)[rows.numbers]
            logits = self.head.logits(rows.states)
            if self.suppressed:
                logits[:, self.suppressed] = -torch.inf
            chosen = _choose(logits, self.sampling.temperature, [self.noises[number] for number in numbers])
            for number, token, state in zip(numbers, chosen.tolist(), rows.states.to("cpu", self.runner.weights.dtype)):
                self.tokens[number].append(token)
                self.states[number].append(state)

            unfinished = np.flatnonzero(~np.isin(chosen, list(self.stops)))
            by_lot = unfinished[np.argsort(self.seeds[numbers[unfinished]], kind="stable")]
            going_on = np.sort(by_lot[: self.sampling.most_rows(step, len(batch))])
            if len(going_on) <= (1 - self.sampling.enough_ended) * len(batch):
                break
            done = len(batch) - len(going_on) * (1 - step / max(self.sampling.new_tokens, self.sampling.most_tokens))
            tick((done - reported) / 2)
            reported = done
            rows.advance(chosen, going_on)
        tick((len(batch) - reported) / 2)


@torch.no_grad()
def write(
    runner: Runner, chat: Chat, prompts: Sequence[str], sampling: Sampling, label: str = "writing"
) -> list[Written]:
    """Complete each rendered prompt. A prompt that is repeated gets another sample each time."""
    writer = _Writer(runner, chat, prompts, sampling)
    with progress(label, len(prompts)) as tick:
        for batch in _batches(writer.prompts, sampling.new_tokens):
            writer.write_batch(batch, tick)

    written = []
    for tokens, states in zip(writer.tokens, writer.states):
        text = chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        written.append(Written(text, np.array(tokens), torch.stack(states)))
    return written
