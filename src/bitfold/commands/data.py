"""bitfold data"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bitfold.commands.quantize import settings_from
from bitfold.config.jobs import ModelRef
from bitfold.config.params import ModelParams, Params
from bitfold.config.reading import overlay, parse_params, read_yaml
from bitfold.console import notice
from bitfold.data.encoding import Encoder
from bitfold.data.store import TokenFiles
from bitfold.data.tokenizing import marked_rows, write_splits
from bitfold.errors import BitfoldError, first_line
from bitfold.files import missing, read_json
from bitfold.machine import do_without_torch, prepare_process
from bitfold.models.hub import download, load_tokenizer
from bitfold.plan.checks import check_columns
from bitfold.report.summary import data_table
from bitfold.report.text import plain_table, printable
from bitfold.run.resolve.data import for_model, tokenize_job
from bitfold.run.resolve.sources import read_template
from bitfold.run.workspace import Workspace

MOST_TOKENS = 1_000_000  # of each split, unless data.max_tokens says otherwise
OPEN, CLOSE = "⟦", "⟧"


def data(source: list[str], model: str | None, rows: int, set_param: list[str]) -> None:
    flags = {"data.train": source[0] if len(source) == 1 else source or None, "model.name": model}
    params_file = Workspace.of_project().params_file
    values = read_yaml(params_file) if params_file.is_file() else {}
    params = parse_params(overlay(values, settings_from(flags, set_param)))
    check_columns(params)
    if params.data.samples_itself:
        raise BitfoldError("data.train: self is written by the model, which this does not load")
    prepare_process()
    if not params.model.trust_remote_code:
        do_without_torch()
    with TemporaryDirectory() as scratch:
        _show(params, rows, Workspace(Path(scratch), Path(scratch, "state")))


def _small_files(params: ModelParams) -> Path:
    """Return a folder with the model's config and tokenizer. No weights are downloaded."""
    if (folder := Path(params.name).expanduser()).is_dir():
        return folder
    if params.name.startswith((".", "/", "~")):
        raise missing("model.name", params.name, "a folder")
    return download(params.name, params.revision, params.trust_remote_code, with_weights=False)


def _show(params: Params, rows: int, workspace: Workspace) -> None:
    folder = _small_files(params.model)
    trust = params.model.trust_remote_code
    ref = ModelRef(name=str(folder), revision=None, fingerprint="", trust_remote_code=trust)
    ref = ref.model_copy(update={"chat_template": read_template(params.model)})
    try:
        tokenizer = load_tokenizer(ref)
        config = read_json(folder / "config.json")
    except Exception as error:  # transformers and the readers under it raise many kinds.
        raise BitfoldError(f"model.name: cannot read {folder}: {first_line(error)}") from None
    if tokenizer.bos_token_id is None:
        add_bos = False
    elif params.model.add_bos is None:
        add_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    else:
        add_bos = params.model.add_bos
    seq2seq = bool(config.get("is_encoder_decoder"))
    text_config = config.get("text_config") or config
    positions = text_config.get("max_position_embeddings", text_config.get("n_positions"))
    vocabulary = text_config.get("vocab_size")
    ref = ref.model_copy(update={"add_bos": add_bos})
    job = for_model(tokenize_job(params, workspace), params, ref, seq2seq, positions, vocabulary)
    files = TokenFiles(workspace.root)
    limited = job.model_copy(update={"max_tokens": job.max_tokens or MOST_TOKENS})
    metrics = write_splits(limited, tokenizer, (), files)
    tokens = (split.get("tokens", 0) for split in metrics.values())
    if not job.max_tokens and any(count >= MOST_TOKENS for count in tokens):
        notice(f"only the first {MOST_TOKENS:,} tokens of a split were read; see data.max_tokens")
    start, end = (f"\x1b[32m{OPEN}", f"{CLOSE}\x1b[0m") if sys.stdout.isatty() else (OPEN, CLOSE)
    print(f"The model learns to say what is inside {OPEN} {CLOSE}.")
    for number, row in enumerate(marked_rows(files, Encoder(tokenizer, add_bos, seq2seq), rows), 1):
        parts = (
            f"{start}{printable(text)}{end}" if learnt else printable(text) for text, learnt in row
        )
        print(f"\n--- Row {number} ---\n{''.join(parts)}")
    header, *lines = data_table(metrics)
    print(f"\n{plain_table(header, lines)}")
