"""A transformers tokenizer as GGUF metadata."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType
from tokenizers import Tokenizer

from bitfold.errors import BitfoldError, some
from bitfold.models.chat import end_of_turn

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
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# llama.cpp knows each way of splitting text by a name.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_TEKKEN,): "tekken",
    (_O200K,): "gpt-4o",
    (_QWEN35,): "qwen35",
    _DEEPSEEK: "deepseek-v3",
}
ESCAPES = str.maketrans({"\r": r"\r", "\n": r"\n"})  # A pattern may have these as they are.
SENTENCEPIECE = "default"
# llama.cpp's parser of Gemma 4's answers must see these, and it would hide control tokens.
GEMMA4_MARKERS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
NEVER_MERGED = -1e9
NO_SPLITTER = "bitfold knows no tokenizer of llama.cpp that splits text as this model's does"
# In llama.cpp, Phi-3's added tokens swallow the whitespace after them, except for these.
PHI3_KEEPS_SPACE = "<unk>", "<s>", "<|endoftext|>"
STOP_KEYS = "eos", "eot", "eom"
PROBE = "It's f(x).\n\n    2048\n\n1. Größe:    3.14 ± 中文, русский\t\n"


def rules_of(tokenizer: Any, folder: Path | None) -> Tokenizer:
    """Return the tokenizer as tokenizer.json defines it, which the model was trained with.

    transformers may rebuild the rules, so its backend is used only where there is no such file.
    """
    if folder and (folder / "tokenizer.json").is_file():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return backend
    raise BitfoldError(NO_SPLITTER)


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return part.get(key, [part]) if part else []


def splitter(rules: Tokenizer) -> str:
    """Return llama.cpp's name for the way in which this tokenizer splits text."""
    description = json.loads(rules.to_str())
    if description["model"]["type"] == "BPE":
        if description["model"].get("byte_fallback"):
            return SENTENCEPIECE
        steps = _steps(description["pre_tokenizer"], "pretokenizers")
        patterns = tuple(
            step.get("pattern", {}).get("Regex", step["type"]).translate(ESCAPES)
            for step in steps
            if step.get("use_regex", True)
        )
        if patterns in SPLITTERS and not any(step.get("add_prefix_space") for step in steps):
            # Granite splits as Llama 3 does, but never takes a whole word without merging.
            merges_all = (
                SPLITTERS[patterns] == "llama-bpe" and not description["model"]["ignore_merges"]
            )
            return "dbrx" if merges_all else SPLITTERS[patterns]
    raise BitfoldError(NO_SPLITTER)


def write_tokenizer(
    writer: GGUFWriter, tokenizer: Any, folder: Path, rows: int, add_bos: bool, stops: list[int]
) -> list[str]:
    """Write the tokenizer's keys, and return a note on each way in which llama.cpp will differ.

    `folder` holds the tokenizer's files.
    """
    rules = rules_of(tokenizer, folder)
    description = json.loads(rules.to_str())
    kind = splitter(rules)
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[PAD{index}]") for index in range(rows)]
    merges = description["model"]["merges"]

    def token_type(index: int) -> TokenType:
        if kind == SENTENCEPIECE and index == tokenizer.unk_token_id:
            return TokenType.UNKNOWN
        if kind == SENTENCEPIECE and re.fullmatch("<0x[0-9A-F]{2}>", tokens[index]):
            return TokenType.BYTE
        if index in added:
            is_hidden = added[index].special and not (is_gemma4 and tokens[index] in GEMMA4_MARKERS)
            return TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
        return TokenType.NORMAL if index in known else TokenType.UNUSED

    added = tokenizer.added_tokens_decoder
    # For Gemma 4, llama.cpp follows the list of merges, and not the tokens' scores.
    is_gemma4 = kind == SENTENCEPIECE and writer.arch == "gemma4"
    writer.add_tokenizer_model(
        "gemma4" if is_gemma4 else "llama" if kind == SENTENCEPIECE else "gpt2"
    )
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
    special = SpecialVocab(folder, load_merges=is_gemma4 or kind != SENTENCEPIECE, n_vocab=rows)
    special.add_special_token |= {"bos": add_bos, "eos": False}  # as the model was measured
    ids = {name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "unk", "pad")}
    special.special_token_ids |= {name: index for name, index in ids.items() if index is not None}
    stops = sorted(
        stops, key=lambda stop: (stop != tokenizer.eos_token_id, stop != end_of_turn(tokenizer))
    )
    special.special_token_ids |= zip(STOP_KEYS, stops, strict=False)
    special.chat_template = template = tokenizer.chat_template
    if isinstance(template, dict):
        special.chat_template = [
            {"name": name, "template": text} for name, text in template.items()
        ]
    special.add_to_gguf(writer, quiet=True)
    forced = (
        ["llama.cpp starts each text of Gemma 4 with BOS."] if is_gemma4 and not add_bos else []
    )
    return [*forced, *_differences(tokenizer, rules, stops[len(STOP_KEYS) :])]


def _differences(tokenizer: Any, rules: Tokenizer, more_stops: list[int]) -> Iterator[str]:
    if more_stops:
        listed = some(tokenizer.convert_ids_to_tokens(more_stops))
        yield (
            f"GGUF names three stop tokens. llama.cpp stops on {listed} only if it knows that "
            "spelling; the Modelfile lists them all."
        )
    plain = {"add_special_tokens": False}
    if rules.encode(PROBE, **plain).ids != tokenizer.encode(PROBE, **plain):
        yield (
            "transformers splits some text otherwise than this model's tokenizer.json does. "
            "llama.cpp follows tokenizer.json."
        )
    if unlike := _spaces_differ(tokenizer, _strips_as_phi3(tokenizer)):
        yield (
            f"llama.cpp treats whitespace beside {some(unlike)} otherwise than this tokenizer "
            "does, and GGUF cannot say how. Write none there in prompts and templates."
        )
    if rules.encode("a", **plain).tokens[0].startswith("▁"):
        if not rules.encode(f"{tokenizer.eos_token}a", **plain).tokens[-1].startswith("▁"):
            yield "llama.cpp puts a space after a special token, where transformers does not."
    elif rules.normalizer and rules.normalizer.normalize_str("e\u0301") != "e\u0301":
        yield "llama.cpp does not normalize Unicode, as this tokenizer does. Give it text in NFC."


def _spaces_differ(tokenizer: Any, as_phi3: bool) -> list[str]:
    """Return the added tokens beside which llama.cpp and the tokenizer differ on whitespace."""
    return [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.lstrip or token.rstrip != (as_phi3 and token.content not in PHI3_KEEPS_SPACE)
    ]


def _strips_as_phi3(tokenizer: Any) -> bool:
    """Return whether llama.cpp can take this for Phi-3's tokenizer, and then comes closer."""
    has_tokens = tokenizer.get_vocab().keys() >= {*PHI3_KEEPS_SPACE, "</s>"}
    return has_tokens and len(_spaces_differ(tokenizer, True)) < len(
        _spaces_differ(tokenizer, False)
    )


def model_name(name: str, tokenizer: Any) -> str:
    """Return the model's name for the file, changed so that it says phi3 only where it should.

    llama.cpp goes by the name to know Phi-3's tokenizer, whose markers swallow spaces.
    """
    plain = re.sub(r"(?i)(phi)-?3", r"\1 3", name)
    if _strips_as_phi3(tokenizer):
        return f"{name} (phi3)" if plain == name else name
    return plain
