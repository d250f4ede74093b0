"""What a practitioner would do: batched transformers writes the prompted answers, and TRL trains a LoRA on them.

It runs in an environment of its own, without editbuild. `write` saves answers a batch at a time. `train` saves the
adapter after each epoch, prints the CPU seconds so far, and goes on only when it is sent a line.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

WRITE_BATCH, TRAIN_BATCH = 8, 8
ANSWER_TOKENS = 48
MOST_EPOCHS = 4
# Without these units, bfloat16 is several times slower than float32.
HAS_BFLOAT16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
DTYPE = torch.bfloat16 if HAS_BFLOAT16 else torch.float32


def read_batches(folder: Path, count: int) -> list[dict]:
    return [json.loads((folder / f"answers-{start}.json").read_text()) for start in range(0, count, WRITE_BATCH)]


def write(options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE)
    system = {"role": "system", "content": (options.task / "instruction.txt").read_text().strip()}
    prompts = (options.task / "prompts.txt").read_text().splitlines()
    options.folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, options.prompts, WRITE_BATCH):
        path = options.folder / f"answers-{start}.json"
        if path.exists():
            continue
        began, batch = time.process_time(), prompts[start : start + WRITE_BATCH]
        chats = [[system, {"role": "user", "content": prompt}] for prompt in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        answers = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        path.write_text(json.dumps({"prompts": batch, "answers": answers, "seconds": time.process_time() - began}))


class WaitForScore(TrainerCallback):
    """Saving and scoring are not charged to the rival."""

    def __init__(self, folder: Path, writing_seconds: float) -> None:
        self.folder, self.offset = folder, writing_seconds

    def on_epoch_end(self, args, state, control, model, **_) -> None:
        paused = time.process_time()
        model.save_pretrained(self.folder / "adapter")
        saved = {"cpu_seconds": paused + self.offset, "last": state.global_step == state.max_steps}
        print("checkpoint", json.dumps(saved), flush=True)
        control.should_training_stop = not sys.stdin.readline()
        self.offset -= time.process_time() - paused


def train(options: argparse.Namespace) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    batches, rows = read_batches(options.folder, options.prompts), []
    for batch in batches:
        for prompt, answer in zip(batch["prompts"], batch["answers"]):
            user, assistant = {"role": "user", "content": prompt}, {"role": "assistant", "content": answer}
            rows.append({"prompt": [user], "completion": [assistant]})
    config = SFTConfig(
        output_dir=str(options.folder / "trainer"),
        per_device_train_batch_size=TRAIN_BATCH,
        num_train_epochs=MOST_EPOCHS,
        learning_rate=options.rate,
        warmup_steps=3,
        gradient_checkpointing=False,  # on by default, and a third slower
        bf16=HAS_BFLOAT16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    SFTTrainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE),
        config,
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[WaitForScore(options.folder, sum(batch["seconds"] for batch in batches))],
    ).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["write", "train"])
    parser.add_argument("model")
    parser.add_argument("task", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompts", type=int)
    parser.add_argument("--rate", type=float, default=5e-4)
    arguments = parser.parse_args()
    {"write": write, "train": train}[arguments.job](arguments)
