"""A model's config, tokenizer and text-model tensors, from a folder or from a model already in memory."""

import hashlib
import math
import mmap
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch.types import Device

from editbuild import exact
from editbuild.edit import PARTS, Edit
from editbuild.errors import InputError, first_line
from editbuild.models.families import activation_of, family_of, matrix_path
from editbuild.models.hub import weight_files
from editbuild.models.info import ModelInfo
from editbuild.models.quantized import check_quantization, dequantize
from editbuild.storage.reading import read_json

_TEXT_TENSOR = re.compile(
    r"(?:model\.language_model\.|language_model\.(?:model\.)?|model\.)?((?:layers|norm|lm_head|embed_tokens|per_layer).*)"
)
_OWN_KEYS = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_")
_GENERATION_KEYS = ("eos_token_id", "suppress_tokens")
_HASH_BLOCK_ELEMENTS, _HASH_BLOCKS_AHEAD = 2**25, 8


def load_tokenizer(folder: Path) -> Any:
    """A folder's tokenizer, with its chat template wherever that is kept."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{folder}: cannot load the tokenizer: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{folder}: holds no tokenizer files")
    if not tokenizer.chat_template and (legacy := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(legacy).get("chat_template")
    return tokenizer


def _check_loaded(model: Any, model_class: str) -> None:
    if any(".lora_" in name for name, _ in model.named_parameters()):
        raise InputError("the loaded model has LoRA adapters on it; pass the base model, after PEFT's unload()")
    if not isinstance(model, getattr(transformers, model_class)):
        raise InputError(f"the loaded model is a {type(model).__name__}; load it as a {model_class}")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as a checkpoint holds it: plain, or packed with the scales of its groups."""

    values: torch.Tensor
    scale: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        """What it takes in this form."""
        return self.values.nbytes + (0 if self.scale is None else self.scale.nbytes)

    def to(self, device: Device, rows: slice = slice(None)) -> "StoredTensor":
        """Some of its rows, on a device."""
        return StoredTensor(self.values[rows].to(device), None if self.scale is None else self.scale[rows].to(device))

    def unpacked(self) -> torch.Tensor:
        """In floating point."""
        return self.values if self.scale is None else dequantize(self.values, self.scale, self.values.shape[1] * 8)


class Checkpoint:
    """Tensors are named relative to the text model, such as `layers.0.mlp.up_proj.weight`."""

    def __init__(self, folder: Path | None, model: Any = None, tokenizer: Any = None) -> None:
        self.folder, self.model, self._tokenizer = folder, model, tokenizer
        raw = model.config.to_dict() if model is not None else read_json(Path(str(folder)) / "config.json")
        self.family = family_of(raw)
        if model is not None:
            _check_loaded(model, self.family.model_class)
        self.quantized = check_quantization(raw)
        try:
            self.config = model.config if model is not None else transformers.AutoConfig.for_model(**raw)
        except Exception as error:
            raise InputError(f"{folder}/config.json: {first_line(error)}") from error
        self.text_config = self.config.get_text_config()
        self.activation = activation_of(self.text_config)

    @cached_property
    def tokenizer(self) -> Any:
        """The caller's, or else the folder's."""
        return self._tokenizer or load_tokenizer(Path(str(self.folder)))

    @cached_property
    def generation_config(self) -> Any:
        """The loaded model's, or the folder's. Only its stop tokens and suppressed tokens are used."""
        if self.model is not None:
            return self.model.generation_config
        if (path := Path(str(self.folder)) / "generation_config.json").is_file():
            stated = read_json(path)
            return transformers.GenerationConfig(**{key: stated.get(key) for key in _GENERATION_KEYS})
        return transformers.GenerationConfig()

    @cached_property
    def _stored(self) -> dict[str, tuple[Any, str]]:
        """Where each tensor is: a file or a state dict, and its key there."""
        if self.model is not None:
            state = self.model.state_dict()
            places = [(state, key) for key in state]
        else:
            places = []
            for path in weight_files(Path(str(self.folder))):
                try:
                    with safe_open(path, "pt") as file:
                        places += [(path, key) for key in file.keys()]  # noqa: SIM118
                except (OSError, SafetensorError) as error:
                    raise InputError(f"{path}: cannot read safetensors weights: {first_line(error)}") from error
        return {found[1]: (place, key) for place, key in places if (found := _TEXT_TENSOR.fullmatch(key))}

    def place(self, name: str) -> tuple[Path | dict[str, torch.Tensor], str]:
        """The file or state dict that holds a tensor, and its key there."""
        if name not in self._stored:
            raise InputError(f"{self.folder or 'the model'}: the checkpoint lacks the tensor {name}")
        return self._stored[name]

    def raw(self, name: str) -> torch.Tensor:
        """The stored tensor. From a file it is memory-mapped, so only the parts that are used get read."""
        place, key = self.place(name)
        if isinstance(place, dict):
            return place[key]
        with safe_open(place, "pt") as file:
            return file.get_tensor(key)

    def stored(self, name: str) -> StoredTensor:
        """A tensor in the form that the checkpoint gives it."""
        if f"{name}_packed" in self._stored:
            return StoredTensor(self.raw(f"{name}_packed"), self.raw(f"{name}_scale"))
        tensor = self.raw(name)
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise InputError(f"{name} is stored as {tensor.dtype}, a quantization that is not supported")
        return StoredTensor(tensor)

    def tensor(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        """Some rows of a tensor on the CPU, dequantized if it is stored packed."""
        return self.stored(name).to("cpu", rows).unpacked()

    def neuron(self, layer: int, index: int) -> list[torch.Tensor]:
        """A neuron's gate row, up row and down column, in float32."""
        gate, up, down = (f"{matrix_path(layer, part)}.weight" for part in PARTS)
        vectors = [self.tensor(name, slice(index, index + 1))[0] for name in (gate, up)]
        stored = self.stored(down)
        if stored.scale is None:
            column = stored.values[:, index]
        else:
            word, group = index // 8, index // (stored.values.shape[1] * 8 // stored.scale.shape[1])
            column = dequantize(stored.values[:, word : word + 1], stored.scale[:, group : group + 1], 8)[:, index % 8]
        return [vector.to("cpu", torch.float32, copy=True) for vector in (*vectors, column)]

    @property
    def stored_dtype(self) -> torch.dtype:
        """That of the matrices, or of their scales if they are packed."""
        stored = self.stored(f"{matrix_path(0, 'up')}.weight")
        return (stored.values if stored.scale is None else stored.scale).dtype

    def _is_unused(self, name: str) -> bool:
        """The published E2B holds keys and values for the layers that share those of an earlier one."""
        found, config = _OWN_KEYS.match(name), self.text_config
        return bool(found and int(found[1]) >= config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0))

    def _hashed_blocks(self, names: Iterable[str]) -> Iterator[np.ndarray]:
        for name in sorted(names):
            if (name == "lm_head.weight" and self.config.tie_word_embeddings) or name.endswith("inv_freq"):
                continue
            yield np.frombuffer(name.encode(), np.uint8)
            for start in range(0, self.raw(name).numel(), _HASH_BLOCK_ELEMENTS):
                block = self.raw(name).reshape(-1)[start : start + _HASH_BLOCK_ELEMENTS].cpu()
                raw = (block.bfloat16() if block.is_floating_point() else block).view(torch.uint8).numpy()
                raw[:: mmap.PAGESIZE].max()  # reads it from disk now, while the block before is being hashed
                yield raw

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the text model's weights that does not depend on sharding, key style or upcasting."""
        return self._hash(name for name in self._stored if not self._is_unused(name))

    def _has_fingerprint(self, built: str) -> bool:
        """Builds of 0.2.0 hashed the unused tensors too."""
        return built == self.fingerprint or (
            any(map(self._is_unused, self._stored)) and built == self._hash(self._stored)
        )

    def _hash(self, names: Iterable[str]) -> str:
        hashed, pending = hashlib.sha256(), []
        with ThreadPoolExecutor(1) as hasher:
            for block in self._hashed_blocks(names):
                pending.append(hasher.submit(hashed.update, block.data))
                if len(pending) > _HASH_BLOCKS_AHEAD:
                    pending.pop(0).result()
        return hashed.hexdigest()

    def mismatch(self, built: ModelInfo, old: Edit) -> str | None:
        """Why this is not the model that was captured, if it is not."""
        if (self.config.model_type, self.text_config.hidden_size) != (built.model_type, built.hidden):
            return f"it was built for a {built.model_type} of width {built.hidden}"
        # A w4a16 checkpoint that transformers has unpacked hashes differently, so there the neurons alone decide.
        if self.quantized == built.quantized and not self._has_fingerprint(built.fingerprint):
            return f"the weights differ from those of {built.name}"
        for layer, before in old.items():
            if layer >= self.text_config.num_hidden_layers or before.index >= self.width(layer):
                return f"it has no neuron {before.index} in layer {layer}"
            for part, vector in zip(PARTS, self.neuron(layer, before.index)):
                if not np.allclose(vector.numpy(), getattr(before, part), rtol=2**-7, atol=0):  # bfloat16's rounding
                    return f"layer {layer} has another {part} vector for neuron {before.index}"
        return None

    def width(self, layer: int) -> int:
        """How many neurons a layer's MLP has."""
        return len(self.stored(f"{matrix_path(layer, 'up')}.weight").values)

    def scalar(self, layer: int) -> float:
        """What a layer's output is multiplied by."""
        return float(self.tensor(f"layers.{layer}.layer_scalar")) if self.family.has_scalars else 1.0

    def gain(self, layer: int) -> np.ndarray | None:
        """[hidden] of the norm after a layer's MLP, if there is one.

        Beside experts, the MLP passes a norm of its own, and then one that it shares with them. This is the gain of
        both together, if the two outputs are unrelated and even across channels.
        """
        offset = self.family.gain_offset
        if offset is None:
            return None

        def of(suffix: str) -> np.ndarray:
            weight = self.tensor(f"layers.{layer}.post_feedforward_layernorm{suffix}.weight")
            return (weight.float().numpy() + offset).astype(np.float64)

        if not getattr(self.text_config, "enable_moe_block", False):
            return of("")
        return of("") * of("_1") / math.hypot(exact.rms(of("_1")), exact.rms(of("_2")))

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """Transformers' own model, with its parameters on the meta device."""
        from accelerate import init_empty_weights

        config = type(self.config).from_dict(
            {k: v for k, v in self.config.to_dict().items() if k != "quantization_config"}
        )
        with init_empty_weights(include_buffers=False):
            model = getattr(transformers, self.family.model_class)._from_config(config, dtype=dtype)
        return model.eval().requires_grad_(False)

    def layers_to_edit(self, wanted: list[int] | None) -> list[int]:
        """`wanted` in order, or every layer."""
        depth = self.text_config.num_hidden_layers
        if wanted and max(wanted) >= depth:
            raise InputError(f"bad value for layers: {max(wanted)}; the model has layers 0 to {depth - 1}")
        return sorted(set(wanted or range(depth)))
