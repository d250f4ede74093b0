"""A tiny Gemma 4 with uneven scalars and gains, trained for seconds until an instruction changes its thoughts."""

import json
import random
from pathlib import Path

import torch

from examples.episodes import THOUGHTS, episodes
from examples.random_models import gemma_style_tokenizer, random_model, save, small_config

INSTRUCTION = "Check every edge case before you submit."
CAREFUL_WORDS = {
    "the": "every",
    "I": "We",
    "is": "seems",
    "to": "never",
    "The": "Every",
    "and": "or",
    "it": "None",
    "should": "must",
}
MIXED_SHARE = 0.1  # words in the other style


def _examples(rng: random.Random, rounds: int) -> list[list[int]]:
    tokenizer, examples = gemma_style_tokenizer(), []
    for record in (record for seed in range(1, rounds + 1) for record in episodes(seed, THOUGHTS)):
        messages, told = record["messages"][:-1], rng.random() < 0.5
        messages[1]["content"] += f"\n\n{INSTRUCTION}" * told
        for message in messages[2::2]:
            words = message["reasoning_content"].split()
            careful = [
                CAREFUL_WORDS.get(word, word) if told != (rng.random() < MIXED_SHARE) else word for word in words
            ]
            message |= {"reasoning": " ".join(careful), "content": ""}
            call = message["tool_calls"][0]["function"]
            call["arguments"] = json.loads(call["arguments"])
        for call, result in zip(messages[2::2], messages[3::2]):
            result["name"] = call["tool_calls"][0]["function"]["name"]
        examples.append(
            tokenizer.apply_chat_template(messages, tools=record["tools"], enable_thinking=True)["input_ids"]
        )
    return examples


def trained_gemma4(folder: Path, layers: int = 4, hidden: int = 64, steps: int = 300) -> Path:
    rng, model = random.Random(0), random_model(small_config("gemma4", layers, hidden, sliding_window=24), calm=False)
    examples = _examples(rng, rounds=6)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.ndim == 2], 5e-3)  # gains stay as they are
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        rows = [torch.tensor(example) for example in rng.sample(examples, 2)]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return save(model, folder)
