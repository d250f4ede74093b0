"""One description per model family. To add a family, add a line to FAMILIES."""

from dataclasses import dataclass, replace
from typing import Any

from editbuild.errors import InputError


@dataclass(frozen=True)
class Family:
    """What differs between architectures."""

    model_class: str
    gain_offset: float | None = None
    """The post-MLP norm multiplies by `gain_offset + weight`. None where there is no such norm."""
    text_path: str = "model"
    gguf_architecture: str = "llama"
    has_scalars: bool = False

    def wrapped_in(self, model_class: str) -> "Family":
        """The same text model inside a multimodal one."""
        return replace(self, model_class=model_class, text_path="model.language_model")


_GEMMA3 = Family("Gemma3ForCausalLM", 1.0, gguf_architecture="gemma3")
_GEMMA4 = Family("Gemma4ForCausalLM", 0.0, gguf_architecture="gemma4", has_scalars=True)
_QWEN3_5 = Family("Qwen3_5ForCausalLM", gguf_architecture="qwen35")
FAMILIES = {
    "gemma4": _GEMMA4.wrapped_in("Gemma4ForConditionalGeneration"),
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4.wrapped_in("Gemma4UnifiedForConditionalGeneration"),
    "gemma4_unified_text": replace(_GEMMA4, model_class="Gemma4UnifiedForCausalLM"),
    "gemma3": _GEMMA3.wrapped_in("Gemma3ForConditionalGeneration"),
    "gemma3_text": _GEMMA3,
    "gemma2": Family("Gemma2ForCausalLM", 1.0, gguf_architecture="gemma2"),
    "gemma": Family("GemmaForCausalLM", gguf_architecture="gemma"),
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM"),
    "qwen2": Family("Qwen2ForCausalLM", gguf_architecture="qwen2"),
    "qwen3": Family("Qwen3ForCausalLM", gguf_architecture="qwen3"),
    "qwen3_5": _QWEN3_5.wrapped_in("Qwen3_5ForConditionalGeneration"),
    "qwen3_5_text": _QWEN3_5,
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


def matrix_path(layer: int, part: str) -> str:
    """The module of an MLP's gate, up or down matrix, relative to the text model."""
    return f"layers.{layer}.mlp.{part}_proj"


def is_recurrent(layer: Any) -> bool:
    """Whether a decoder layer has linear attention, which carries a state in place of keys and values."""
    return hasattr(layer, "linear_attn")


def mixer_of(layer: Any) -> Any:
    """The module through which a decoder layer's tokens see earlier ones."""
    return layer.linear_attn if is_recurrent(layer) else layer.self_attn


def family_of(config: dict[str, Any]) -> Family:
    """The family of a `config.json`, or a refusal that names what is unsupported."""
    kind, text = config.get("model_type"), config.get("text_config") or config
    has_experts = any(text.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
    if has_experts and not str(kind).startswith("gemma4"):  # Gemma 4 keeps a dense MLP beside its experts
        raise InputError(f"model type '{kind}' with a mixture of experts (MoE) is not supported: it has no dense MLP")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(f"model type '{kind}' is not supported; editbuild reads {', '.join(FAMILIES)}")
    if config.get("auto_map") and (named := config.get("architectures")) not in (None, [FAMILIES[kind].model_class]):
        raise InputError(f"architecture {named} needs remote code, which editbuild never runs")
    if text.get("mlp_bias"):
        raise InputError("mlp_bias is not supported: an adapter cannot cancel the old neuron's bias")
    if text.get("use_bidirectional_attention") in (True, "all"):
        raise InputError("use_bidirectional_attention is not supported: the model must be causal")
    if "longrope" in str([text.get("rope_scaling"), text.get("rope_parameters")]):
        raise InputError("longrope is not supported: a token's state would depend on the length of its call")
    return FAMILIES[kind]


def activation_of(text_config: Any) -> str:
    """`silu` or `gelu`, or a refusal."""
    name = getattr(text_config, "hidden_activation", None) or text_config.hidden_act
    if name not in _ACTIVATIONS:
        raise InputError(f"activation '{name}' is not supported; editbuild reads {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
