"""The Modelfile from which Ollama imports a GGUF file."""

from typing import Any

from bitfold.models.chat import default_system, stop_tokens

# Ollama's name for each setting of a generation config that both have.
SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    "repetition_penalty": "repeat_penalty",
}


def modelfile(file: str, generation_config: Any, tokenizer: Any) -> str:
    """It has no TEMPLATE, which would take the place of the chat template in the file."""
    lines, stated = [f"FROM ./{file}"], generation_config.to_diff_dict()
    for token in stop_tokens(generation_config, tokenizer):
        text = tokenizer.convert_ids_to_tokens(token)
        # A Modelfile has no escapes. The file itself stops on such a token all the same.
        if text and text.isprintable() and '"' not in text:
            lines.append(f'PARAMETER stop "{text}"')
    lines += [
        f"PARAMETER {theirs} {stated[ours]}"
        for ours, theirs in SAMPLING.items()
        if isinstance(stated.get(ours), int | float)
    ]
    # Some versions match that template to one of their own, which lacks this.
    if (system := default_system(tokenizer)) and '"""' not in f'{system}"':
        lines.append(f'SYSTEM """{system}"""')
    return "\n".join(lines) + "\n"
