"""A transformers tokenizer as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from bitfold.errors import BitfoldError

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = _TEKKEN.replace("|[^", f"{_CONTRACTION}|[^").replace(
    r"|\p{N}|", _CONTRACTION + r"|\p{N}{1,3}|"
)
# llama.cpp knows each way of splitting text by a name.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_TEKKEN,): "tekken",
    (_O200K,): "gpt-4o",
}
SENTENCEPIECE = "default"
NEVER_MERGED = -1e9


def _description(tokenizer: Any) -> dict[str, Any]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return json.loads(backend.to_str()) if backend else {"model": {"type": None}}


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return part.get(key, [part]) if part else []


def splitter(tokenizer: Any) -> str:
    description = _description(tokenizer)
    if description["model"]["type"] == "BPE":
        if description["model"].get("byte_fallback"):
            return SENTENCEPIECE
        steps = _steps(description["pre_tokenizer"], "pretokenizers")
        found = tuple(
            step.get("pattern", {}).get("Regex", step["type"])
            for step in steps
            if step.get("use_regex", True)
        )
        if found in SPLITTERS and not any(step.get("add_prefix_space") for step in steps):
            # Granite splits as Llama 3 does, but never takes a whole word without merging.
            merges_all = (
                SPLITTERS[found] == "llama-bpe" and not description["model"]["ignore_merges"]
            )
            return "dbrx" if merges_all else SPLITTERS[found]
    raise BitfoldError("llama.cpp has no tokenizer that splits text as this model's does")


def write_tokenizer(
    writer: GGUFWriter, tokenizer: Any, folder: Path, rows: int, add_bos: bool
) -> None:
    """`folder` holds the tokenizer's files."""
    description, kind = _description(tokenizer), splitter(tokenizer)
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(rows)]
    merges = description["model"]["merges"]

    def token_type(index: int) -> TokenType:
        if kind == SENTENCEPIECE and index == tokenizer.unk_token_id:
            return TokenType.UNKNOWN
        if kind == SENTENCEPIECE and re.fullmatch("<0x[0-9A-F]{2}>", tokens[index]):
            return TokenType.BYTE
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        return TokenType.NORMAL if index in known else TokenType.UNUSED

    added = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("llama" if kind == SENTENCEPIECE else "gpt2")
    writer.add_tokenizer_pre(kind)
    if kind == SENTENCEPIECE:  # llama.cpp looks for added tokens before it marks the spaces.
        tokens = [t.replace("▁", " ") if i in added else t for i, t in enumerate(tokens)]
    writer.add_token_list(tokens)
    writer.add_token_types([token_type(index) for index in range(rows)])
    if kind == SENTENCEPIECE:
        # llama.cpp merges the pair whose result scores highest, so an early merge scores high.
        scores = {left + right: -rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([float(scores.get(token, NEVER_MERGED)) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    special = SpecialVocab(folder, load_merges=kind != SENTENCEPIECE, n_vocab=rows)
    special.add_special_token |= {"bos": add_bos, "eos": False}  # as the model was measured
    special.add_to_gguf(writer, quiet=True)
