"""bitfold generate"""

from bitfold.errors import BitfoldError
from bitfold.files import ARTIFACTS
from bitfold.machine import prepare_process
from bitfold.models.manifest import MANIFEST, read_manifest
from bitfold.report.text import printable


def run(prompt: str, max_new_tokens: int, chat: bool) -> None:
    if not (ARTIFACTS / "ptq" / MANIFEST).is_file():
        raise BitfoldError("there is no final model here. Run `dvc repro`, or `dvc pull`.")
    if not prompt.strip():
        raise BitfoldError("the prompt is empty")
    prepare_process()

    from bitfold.data.encoding import Encoder
    from bitfold.evaluate.answers import generate
    from bitfold.evaluate.final import load_final
    from bitfold.models.loading import load_tokenizer

    ref = read_manifest(ARTIFACTS / "ptq").model
    tokenizer = load_tokenizer(ref)
    if chat and not tokenizer.chat_template:
        raise BitfoldError(f"--chat: {ref.name} has no chat template")
    model = load_final(ref)
    encoder = Encoder(tokenizer, ref.add_bos, model.config.is_encoder_decoder)
    ids = encoder.prompt(prompt)
    if chat:
        turn = [{"role": "user", "content": prompt}]
        (ids,) = encoder.plain(
            [tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)]
        )
    ((text, _),) = generate(model, tokenizer, [ids], max_new_tokens)
    print(printable(text))
