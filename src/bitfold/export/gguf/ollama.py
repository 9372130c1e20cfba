"""The Modelfile from which Ollama imports a GGUF file."""

import re
from typing import Any

from bitfold.models.chat import default_system, stop_tokens

# Ollama's name for each setting of a generation config that both have.
SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    "repetition_penalty": "repeat_penalty",
}


def modelfile(file: str, generation_config: Any, tokenizer: Any) -> str:
    """Return the Modelfile. It has no TEMPLATE, which would replace the file's chat template."""
    lines = [f"FROM ./{file}"]
    # Unless the penalty is stated, Ollama applies 1.1.
    stated = {"repetition_penalty": 1.0} | generation_config.to_diff_dict()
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
    # Some versions of Ollama swap in a built-in template, which lacks the default system message.
    if system := default_system(tokenizer):
        # A value ends with the first line that ends in three quotes, so the rest goes into
        # further system messages. Ollama joins those with an empty line.
        first, *rest = re.split(r'(?<=""")[^\S\n]*\n\s*(?=\S)', system)
        lines += [f'SYSTEM """{first}"""', *(f'MESSAGE system """{part}"""' for part in rest)]
    return "\n".join(lines) + "\n"
