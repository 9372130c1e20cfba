"""What a chat model is scored on: its own held-out answers, code, languages and a long text."""

from dataclasses import asdict

from bitfold.config.jobs import ChatTests
from bitfold.data.builtin import builtin_rows, mixed_documents
from bitfold.data.encoding import Encoder
from bitfold.data.prompts import Prompter
from bitfold.data.sampler import Sampler
from bitfold.data.store import CHAT_TESTS, IGNORED, TokenFiles, TokenRow, write_rows
from bitfold.errors import BitfoldError
from bitfold.files import write_json

SCORED_OF_LONG = 0.25  # at its end


def write_chat_tests(
    wanted: ChatTests, encoder: Encoder, sampler: Sampler, files: TokenFiles
) -> None:
    """The answers belong to the protocol, so they do not follow the run's seed."""
    scripts = Prompter(encoder.tokenizer, 0).held_out(wanted.answers, wanted.max_new_tokens)
    longest = max(len(script.prompts[0]) for script in scripts)
    if longest >= wanted.positions:
        raise BitfoldError(
            f"a question in the chat template has {longest} tokens, and the model has "
            f"{wanted.positions} positions. Set perplexity.chat.answers: 0."
        )
    length = min(longest + wanted.max_new_tokens, wanted.positions)
    samples = sampler.rows(scripts, length, use_bfloat16=False)
    asked = {"scripts": list(map(asdict, scripts)), "length": length}
    write_json(files.chat, asked | {"ended": [sample.ended for sample in samples]})

    answers, code, languages, long = map(files.test, CHAT_TESTS)
    write_rows(answers, (labelled(sample.tokens, sample.drawn) for sample in samples))
    for file, kind in (code, "held-out-code"), (languages, "held-out-languages"):
        rows = (encoder.prompt(text)[: wanted.positions] for text in mixed_documents(kind))
        write_rows(file, ((ids, ids) for ids in rows))
    if wanted.long_len:
        text = "\n\n".join(row["text"] for row in builtin_rows("builtin:python-docs", "test"))
        ids = encoder.prompt(encoder.start_of(text, wanted.long_len))[: wanted.long_len]
        context = (1 - SCORED_OF_LONG) * len(ids)
        write_rows(long, [labelled(ids, [at >= context for at in range(len(ids))])])


def labelled(ids: list[int], scored: list[bool]) -> TokenRow:
    return ids, [token if kept else IGNORED for token, kept in zip(ids, scored, strict=True)]
