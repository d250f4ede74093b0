"""A float32 GGUF of a Llama or Gemma 4 checkpoint. It takes token ids only: its vocabulary is a placeholder."""

import gguf
import numpy as np

from tests.helpers import decoder


def _interleave_heads(weight, heads):
    """llama.cpp's Llama rotates adjacent channels, where transformers rotates the two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_base(model, path):
    text = decoder(model)
    config, layers = text.config, text.layers
    is_gemma = config.model_type.startswith("gemma4")
    writer = gguf.GGUFWriter(path, "gemma4" if is_gemma else "llama")
    writer.add_block_count(len(layers))
    writer.add_context_length(4096)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv([layer.self_attn.k_proj.out_features // layer.self_attn.head_dim for layer in layers])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if is_gemma:
        local, wide = layers[0].self_attn.head_dim, layers[-1].self_attn.head_dim
        for name in ("key_length", "value_length"):
            getattr(writer, f"add_{name}")(wide)
            getattr(writer, f"add_{name}_swa")(local)
        writer.add_rope_dimension_count(wide)
        writer.add_rope_dimension_count_swa(local)
        writer.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern([layer.self_attn.is_sliding for layer in layers])
        writer.add_shared_kv_layers(0)
        writer.add_embedding_length_per_layer_input(0)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
        rotated = text.rotary_emb.full_attention_inv_freq.numpy() > 0
        writer.add_tensor("rope_freqs.weight", np.where(rotated, 1, 1e30).astype(np.float32))
    else:
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{n:02X}>" if n < 256 else f"t{n}" for n in range(config.vocab_size)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4 if is_gemma else gguf.MODEL_ARCH.LLAMA, len(layers))
    for name, tensor in text.state_dict().items():
        weight = tensor.numpy()
        if not is_gemma and ("q_proj" in name or "k_proj" in name):
            weight = _interleave_heads(weight, len(weight) // layers[0].self_attn.head_dim)
        stem = name.removesuffix(".weight")
        target = names.get_name(f"model.{stem}")
        if is_gemma and stem.endswith(("post_attention_layernorm", "pre_feedforward_layernorm")):
            target = f"blk.{stem.split('.')[1]}.{'ffn_norm' if 'pre_' in stem else 'post_attention_norm'}"
        writer.add_tensor(f"{target}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
