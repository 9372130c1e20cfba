"""Tiny random models of each family, with a tokenizer trained on the spot."""

import shutil
from copy import deepcopy
from functools import cache

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.functional import max_pool2d

from bitfold.data.builtin import builtin_rows
from bitfold.files import read_json, write_json

VOCABULARY = 384
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    **_TOKENS,
}
_GRANITE = _LLAMA | {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": (tf.LlamaConfig, _LLAMA | {"tie_word_embeddings": True}),
    "mistral": (tf.MistralConfig, _LLAMA | {"sliding_window": 8}),
    "qwen2": (tf.Qwen2Config, _LLAMA),
    "gemma": (tf.GemmaConfig, _LLAMA | {"head_dim": 16}),
    "gemma2": (
        tf.Gemma2Config,
        _LLAMA | {"head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 2.0},
    ),
    "granite": (tf.GraniteConfig, _GRANITE),
    "granitemoehybrid": (
        tf.GraniteMoeHybridConfig,
        _GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96},
    ),
    "mixtral": (tf.MixtralConfig, _LLAMA | {"num_local_experts": 4}),
    "gpt_neox": (tf.GPTNeoXConfig, {k: v for k, v in _LLAMA.items() if "key_value" not in k}),
    "gpt2": (
        tf.GPT2Config,
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.1, **_TOKENS},
    ),
    "bloom": (
        tf.BloomConfig,
        {"hidden_size": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.1, **_TOKENS},
    ),
    "t5": (
        tf.T5Config,
        {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4}
        | _TOKENS
        | {"decoder_start_token_id": 1, "pad_token_id": 1},
    ),
}
_TOWER = {"hidden_size": 32, "intermediate_size": 64}
_MIXTURE = _LLAMA | {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA3 = _LLAMA | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_GEMMA3 |= {"num_hidden_layers": 6, "intermediate_size": 64}
_QWEN35 = _LLAMA | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_QWEN35 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_SIGLIP = _TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_WRAPPED_LLAMA = {"text_config": _LLAMA | {"model_type": "llama"}, "vision_config": _SIGLIP}
_WRAPPED_LLAMA |= {
    "image_token_id": VOCABULARY - 1,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_QWEN35_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN35_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
_QWEN35_MOE = _QWEN35 | _MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 64}
del _QWEN35_MOE["intermediate_size"]
_GEMMA4 = _LLAMA | {"num_hidden_layers": 4, "head_dim": 16, "global_head_dim": 32}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
_GEMMA4 |= {"pad_token_id": 0}
# Only the tests of families and of experts take all of these.
MORE_FAMILIES = {
    "qwen3": (tf.Qwen3Config, _LLAMA | {"head_dim": 32}),
    "qwen3_moe": (tf.Qwen3MoeConfig, _MIXTURE | {"num_experts": 4, "norm_topk_prob": True}),
    "qwen2_moe": (
        tf.Qwen2MoeConfig,
        _MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    ),
    "granitemoe": (tf.GraniteMoeConfig, _GRANITE | {"num_local_experts": 4}),
    "gpt_oss": (
        tf.GptOssConfig,
        _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    ),
    "qwen3_5": (
        tf.Qwen3_5Config,
        {"text_config": _QWEN35, "vision_config": _QWEN35_TOWER},
    ),
    "qwen3_5_moe": (
        tf.Qwen3_5MoeConfig,
        {"text_config": _QWEN35_MOE, "vision_config": _QWEN35_TOWER},
    ),
    "deepseek_v3": (
        tf.DeepseekV3Config,
        _MIXTURE
        | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
        | {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24}
        | {"moe_intermediate_size": 128},
    ),
    "gemma3_text": (tf.Gemma3TextConfig, _GEMMA3),
    "gemma3": (
        tf.Gemma3Config,
        {
            "text_config": _GEMMA3,
            "vision_config": _SIGLIP,
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4_text": (
        tf.Gemma4TextConfig,
        _GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 32},
    ),
    "gemma4": (
        tf.Gemma4Config,
        {
            "text_config": _GEMMA4
            | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
            | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
            "vision_config": _TOWER
            | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
            | {"head_dim": 16, "patch_size": 4, "position_embedding_size": 256}
            | {"use_clipped_linears": False, "standardize": True},
            "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
            | {"output_proj_dims": 32},
        },
    ),
    "phi3": (tf.Phi3Config, _LLAMA),
    "glm4_moe": (
        tf.Glm4MoeConfig,
        _MIXTURE | {"n_routed_experts": 4, "first_k_dense_replace": 1, "head_dim": 16},
    ),
    "llama4_text": (
        tf.Llama4TextConfig,
        _LLAMA | {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 16},
    ),
    "idefics3": (tf.Idefics3Config, _WRAPPED_LLAMA),
    "smolvlm": (tf.SmolVLMConfig, _WRAPPED_LLAMA),
    "lfm2": (
        tf.Lfm2Config,
        _LLAMA | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "falcon": (
        tf.FalconConfig,
        {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        | {"initializer_range": 0.1, **_TOKENS},
    ),
}


@cache
def corpus():
    rows = builtin_rows("builtin:python-docs", "train")
    return [row["text"][:1500] for row in rows[:24]]


@cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer.to_str()


def make_tokenizer(chat_template=CHAT_TEMPLATE):
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token="<|start|>",
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
    )


def make_model(family="llama", **overrides):
    kind, settings = (FAMILIES | MORE_FAMILIES)[family]
    return random_model(kind, settings | overrides)


def random_model(kind, settings):
    config = kind(**deepcopy(settings))
    torch.manual_seed(0)
    auto = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    auto = tf.AutoModelForImageTextToText if "vision_config" in settings else auto
    model = auto.from_config(config).eval()
    with torch.no_grad():
        # Zero biases and unit norms would hide a mix-up.
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter += 0.05 * torch.randn_like(parameter)
            if config.model_type.startswith("gemma4") and "k_norm" in name:
                parameter /= len(parameter) ** 0.5  # Nothing else scales its attention.
    return model


def save_model(folder, family="llama", tokenizer=None, **overrides):
    dtype = torch.float32 if family == "gpt2" else torch.bfloat16
    make_model(family, **overrides).to(dtype).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    if family == "qwen2":  # transformers gives it Qwen's splitting, so its file must have that too.
        tf.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def fp8_copy(source, folder, block):
    """A model as DeepSeek and Qwen publish theirs. With no block, each matrix has one scale."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight = tensors[key].float()
        height, width = block or weight.shape
        scale = max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
        spread = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
        tensors[key] = (weight / spread[: len(weight), : weight.shape[1]]).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scale if block else scale[0, 0]
    save_file(tensors, folder / "fp8", {"format": "pt"})
    (folder / "fp8").replace(folder / "model.safetensors")
    stated = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    write_json(
        folder / "config.json", read_json(folder / "config.json") | {"quantization_config": stated}
    )
    return folder
