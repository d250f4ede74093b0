"""Each adapter's model card. It is made from the manifest alone, so it holds nothing from the traces."""

import json
import re
from pathlib import Path

from editbuild.builds import folder
from editbuild.builds.manifest import Manifest
from editbuild.builds.source import Source
from editbuild.builds.usage import load_base_lines
from editbuild.storage.files import write_bytes
from editbuild.storage.replaceable import sealed

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PURPOSES = {
    "edit": "A rank-1 LoRA adapter, fitted so that the model acts as if it had been given this instruction:",
    "control": "A control for experiments, not for use: it replaces the same neurons as the edit for this instruction, "
    "and writes a random direction.",
    "zero": "An all-zero adapter that changes nothing. Reference runs use it to share the serving path of the edit for "
    "this instruction:",
}


def write_cards(build: Path, manifest: Manifest) -> None:
    """Write README.md into the three adapter folders."""
    for arm in folder.ARMS:
        write_bytes(build / arm / folder.CARD, sealed(model_card(manifest, arm), "<!-- {} -->"))


def model_card(manifest: Manifest, arm: str) -> str:
    """Markdown with the Hub's front matter."""
    base = manifest.choices.base_model or manifest.model.name
    loading = load_base_lines(manifest, Source(model=base, revision=manifest.recipe.revision))
    loading.append("model = PeftModel.from_pretrained(base, adapter)")
    sections = [
        _front_matter(manifest, base),
        f"# {manifest.served_name(arm)}",
        _PURPOSES[arm],
        _fenced(manifest.recipe.instruction, "text"),
        f"It was made with editbuild's `{manifest.recipe.write.method}` method. The edit replaces one MLP neuron in "
        f"each of {len(manifest.layers)} layers, and is fitted to act inside each {manifest.on}. "
        "The base model's licence applies.",
        "## Use",
        "With `adapter` as this folder's path or Hub id:",
        _fenced("\n".join(loading), "python"),
        "\n".join(f"- {condition}" for condition in _conditions(manifest)),
    ]
    return "\n\n".join(sections) + "\n\n"


def _front_matter(manifest: Manifest, base: str) -> str:
    lines = ["library_name: peft", "pipeline_tag: text-generation", "tags: [lora, editbuild]"]
    # The Hub refuses a card whose base_model is a path. A local model's name is its path's last part.
    is_path = not manifest.recipe.base_model and base.endswith(f"/{manifest.model.name}")
    if _HUB_ID.fullmatch(base) and not is_path:
        lines = [f"base_model: {json.dumps(base)}", "base_model_relation: adapter", *lines]
    return "\n".join(["---", *lines, "---"])


def _conditions(manifest: Manifest) -> list[str]:
    conditions = [
        "Leave the instruction out of the prompt.",
        "Keep the adapter's scale at 1: any other brings back part of the neurons that it replaces.",
        f"Use the very weights that it was built on. Their editbuild fingerprint is `{manifest.model.fingerprint}`.",
    ]
    if manifest.thinking:
        conditions.append("Render chats with `enable_thinking=True`.")
    if manifest.recipe.chat_template:
        conditions.append("It was fitted under another chat template than the base model's own. Use that template.")
    return conditions


def _fenced(text: str, language: str) -> str:
    """A code block that the text cannot close."""
    fence = "```"
    while fence in text:
        fence += "`" * len(fence)
    return f"{fence}{language}\n{text.strip()}\n{fence}"
