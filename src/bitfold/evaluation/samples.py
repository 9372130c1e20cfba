"""A few prompts that each model answers, for the report."""

from itertools import islice, takewhile

from bitfold.data.encoding import Encoder
from bitfold.data.store import IGNORED, TokenFiles, TokenRows
from bitfold.evaluation.answers import Record, generate
from bitfold.files import read_json_lines
from bitfold.models.chat import end_of_turn
from bitfold.models.graph import Model

SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 4, 24, 24
QUESTIONS = "What is the capital of France?", "Write a Python function that adds two numbers."

Prompt = tuple[str, list[int]]  # as it is shown, and as it is asked


def answer_samples(model: Model, encoder: Encoder, files: TokenFiles) -> list[Record]:
    rows = TokenRows(files.test())
    prompts = _of_text(encoder, files) if rows.is_text else _of_rows(encoder, rows)
    room = getattr(model.config, "max_position_embeddings", None)
    if not (prompts := [own for own in prompts if not room or len(own[1]) < room]):
        return []
    said = generate(model, encoder.tokenizer, [ids for _, ids in prompts], NEW_TOKENS)
    return [
        {"prompt": shown, "completion": text, "stopped": stopped}
        for (shown, _), (text, stopped) in zip(prompts, said, strict=True)
    ]


def _of_text(encoder: Encoder, files: TokenFiles) -> list[Prompt]:
    """Questions for a chat model, and passages of the test text that are cut short."""
    chats = not encoder.seq2seq and end_of_turn(encoder.tokenizer) is not None
    prompts = [(question, encoder.asked(question)) for question in QUESTIONS] if chats else []
    passages, count = read_json_lines(files.last_word), SAMPLES - len(prompts)
    for passage in passages[:: max(1, len(passages) // count)][:count]:
        text = encoder.tokenizer.decode(encoder.plain([passage["context"]])[0][:PROMPT_TOKENS])
        prompts.append((text, encoder.prompt(text)))
    return prompts


def _of_rows(encoder: Encoder, rows: TokenRows) -> list[Prompt]:
    """The test rows, each as far as its first target."""
    prompts = []
    for ids, labels in islice(map(rows.__getitem__, range(len(rows))), SAMPLES):
        unscored = len(list(takewhile(IGNORED.__eq__, labels or ())))
        if asked := ids if encoder.seq2seq else ids[:unscored]:
            prompts.append((encoder.tokenizer.decode(asked, skip_special_tokens=True), asked))
    return prompts
