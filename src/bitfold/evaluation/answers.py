"""Generate answers greedily, in batches, and grade them."""

import math
from typing import Any

import torch
from transformers import GenerationConfig

from bitfold.config.params import AnswersParams
from bitfold.console import progress
from bitfold.data.batches import check_tokens
from bitfold.data.grading import MARKER, detect_kind, grade
from bitfold.errors import BitfoldError
from bitfold.files import Metrics, hash_values
from bitfold.models.chat import stop_tokens
from bitfold.models.graph import Model, device_of

Record = dict[str, Any]


@torch.no_grad()
def generate(
    model: Model, tokenizer: Any, prompts: list[list[int]], max_new_tokens: int
) -> list[tuple[str, bool]]:
    """Return each prompt's greedy continuation, and whether it ended by itself."""
    check_tokens(prompts, model.config)
    seq2seq = model.config.is_encoder_decoder
    longest = max(map(len, prompts))
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions and not seq2seq:
        if longest >= positions:
            raise BitfoldError(
                f"a prompt of {longest} tokens fills the model's {positions} positions"
            )
        max_new_tokens = min(max_new_tokens, positions - longest)
    saved_config = model.generation_config
    stops = sorted(stop_tokens(saved_config, tokenizer))

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        gaps = [[filler] * (longest - len(row)) for row in rows]
        joined = [row + gap if seq2seq else gap + row for row, gap in zip(rows, gaps, strict=True)]
        return torch.tensor(joined, device=device_of(model))

    # transformers fills what a config leaves unset from the model's own, penalties included.
    model.generation_config = GenerationConfig(
        decoder_start_token_id=saved_config.decoder_start_token_id
    )
    try:
        sequences = model.generate(
            input_ids=padded(prompts, stops[0]),
            attention_mask=padded([[1] * len(prompt) for prompt in prompts], 0),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=stops,
            pad_token_id=stops[0],
        )
    finally:
        model.generation_config = saved_config
    results = []
    for tokens in sequences[:, 1 if seq2seq else longest :].tolist():
        end = next((index for index, token in enumerate(tokens) if token in stops), None)
        results.append((tokenizer.decode(tokens[:end], skip_special_tokens=True), end is not None))
    return results


def answer_questions(
    model: Model,
    tokenizer: Any,
    questions: list[Record],
    settings: AnswersParams,
    quiet: bool = False,
) -> list[Record]:
    kind: str = settings.kind
    if kind == "auto":
        kind = detect_kind([row["answer"] for row in questions])
    order = sorted(range(len(questions)), key=lambda index: -len(questions[index]["input_ids"]))
    batches = [
        order[at : at + settings.batch_size] for at in range(0, len(order), settings.batch_size)
    ]
    records: dict[int, Record] = {}
    for batch in batches if quiet else progress(batches, "Answers", "batch"):
        prompts = [questions[index]["input_ids"] for index in batch]
        generated = generate(model, tokenizer, prompts, settings.max_new_tokens)
        for index, (text, stopped) in zip(batch, generated, strict=True):
            row = questions[index]
            graded = grade(text, row["answer"], kind)
            marked = MARKER in text or not row["expects_marker"]
            records[index] = {
                "question": row["question"],
                "answer": row["answer"],
                "completion": text,
                **graded,
                "well_formed": marked and graded["prediction"] is not None,
                "stopped": stopped,
            }
    return [records[index] for index in range(len(questions))]


def summarize(records: list[Record]) -> Metrics:
    def share(key: str) -> float:
        return sum(bool(record[key]) for record in records) / len(records)

    accuracy = share("correct")
    return {
        "accuracy": accuracy,
        "accuracy_stderr": math.sqrt(accuracy * (1 - accuracy) / max(len(records) - 1, 1)),
        **{key: share(key) for key in ("contains_answer", "well_formed", "stopped")},
        "questions": len(records),
    }


def protocol(questions: list[Record], settings: AnswersParams) -> Metrics:
    return {
        "questions_sha256": hash_values(questions)[:16],
        "max_new_tokens": settings.max_new_tokens,
        "kind": settings.kind,
    }
