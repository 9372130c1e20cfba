"""The memory that llama.cpp b9222 takes to run a file, besides its weights.

This is for its defaults: one sequence, a cache in 16 bits, flash attention, 512 tokens at once.
"""

from bitfold.config.layout import Outline

BATCH = 512
PADDING = 256  # of a cache's length


def running_bytes(outline: Outline, vocabulary: int, context: int) -> dict[str, int]:
    def count(key: str, block: int = 0, otherwise: int = 0) -> int:
        value = outline.keys.get(key, otherwise)
        return value[block] if isinstance(value, list) else value

    width, context = count("embedding_length"), _padded(context)
    blocks = count("block_count") - count("nextn_predict_layers")
    window = count("attention.sliding_window")
    sliding = _padded(min(context, window + BATCH))
    inner, state = count("ssm.inner_size"), count("ssm.state_size")
    mixed = inner + 2 * count("ssm.group_count") * state
    recurrent = max(count("ssm.conv_kernel") - 1, 0) * mixed + state * inner
    recurrent += max(count("shortconv.l_cache") - 1, 0) * width

    cache = states = 0
    for block in range(blocks - count("attention.shared_kv_layers")):
        queries = count("attention.head_count", block)
        heads = count("attention.head_count_kv", block, queries)
        if not heads or (block + 1) % count("full_attention_interval", otherwise=1):
            states += 4 * recurrent
            continue
        slides = bool(window and outline.slides[block : block + 1] == [True])
        key, value = (
            count(f"{name}_swa" if slides else name, otherwise=count(name, 0, width // queries))
            for name in ("attention.key_length", "attention.value_length")
        )
        if "attention.key_length_mla" in outline.keys:  # The values are a part of the keys.
            value = 0
        cache += 2 * heads * (key + value) * (sliding if slides else context)

    chosen = count("expert_used_count")
    dense = max(count("feed_forward_length", block) for block in range(blocks))
    experts = chosen * (count("expert_feed_forward_length") or dense)
    masks = 1.5 * (context + (sliding if window else 0))
    # One buffer serves the logits and the widest block in turn.
    in_block = 4 * width + masks + max(3 * dense * (not chosen), 3 * experts + chosen * width)
    work = 4 * BATCH * max(vocabulary + 2 * width, in_block)
    return {"KV cache": cache, "recurrent states": states, "buffers": int(work)}


def _padded(tokens: int) -> int:
    return tokens + -tokens % PADDING
