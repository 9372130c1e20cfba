"""Have a model answer a few prompts, for the report."""

from itertools import takewhile

from bitfold.data.encoding import Encoder
from bitfold.data.store import IGNORED, TokenFiles, TokenRows
from bitfold.evaluation.answers import Record, generate
from bitfold.files import read_json_lines
from bitfold.models.chat import chats
from bitfold.models.graph import Model

SAMPLES = 4
PROMPT_TOKENS = 24
NEW_TOKENS = 24
QUESTIONS = "What is the capital of France?", "Write a Python function that adds two numbers."

Prompt = tuple[str, list[int]]  # the text that the report shows, and the model's input tokens


def answer_samples(model: Model, encoder: Encoder, files: TokenFiles) -> list[Record]:
    rows = TokenRows(files.test())
    prompts = _text_prompts(encoder, files) if rows.is_text else _row_prompts(encoder, rows)
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions:
        prompts = [(shown, ids) for shown, ids in prompts if len(ids) < positions]
    if not prompts:
        return []
    completions = generate(model, encoder.tokenizer, [ids for _, ids in prompts], NEW_TOKENS)
    return [
        {"prompt": shown, "completion": text, "stopped": stopped}
        for (shown, _), (text, stopped) in zip(prompts, completions, strict=True)
    ]


def _text_prompts(encoder: Encoder, files: TokenFiles) -> list[Prompt]:
    """Return the starts of passages of the test text, after some questions if the model chats."""
    is_chat = not encoder.seq2seq and chats(encoder.tokenizer)
    prompts = [(question, encoder.asked(question)) for question in QUESTIONS] if is_chat else []
    passages = read_json_lines(files.last_word)
    count = SAMPLES - len(prompts)
    for passage in passages[:: max(1, len(passages) // count)][:count]:
        text = encoder.tokenizer.decode(encoder.plain([passage["context"]])[0][:PROMPT_TOKENS])
        prompts.append((text, encoder.prompt(text)))
    return prompts


def _row_prompts(encoder: Encoder, rows: TokenRows) -> list[Prompt]:
    """Return the first test rows, each cut before its first target."""
    prompts = []
    for ids, labels in rows.first(SAMPLES):
        unscored = len(list(takewhile(IGNORED.__eq__, labels or ())))
        prompt = ids if encoder.seq2seq else ids[:unscored]
        if prompt:
            prompts.append((encoder.tokenizer.decode(prompt, skip_special_tokens=True), prompt))
    return prompts
