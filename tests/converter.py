"""llama.cpp's own converter, in a process that serves many tests. `make test-slow` fetches it.

It needs its own copy of the gguf package, so it cannot share a process with bitfold.
"""

import json
import subprocess
import sys
import traceback
from functools import cache
from pathlib import Path

FOLDER = Path(sys.prefix, "llama.cpp")


@cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes)


def convert(folder, file, *options, real_tokenizer=False):
    """Run convert_hf_to_gguf.py with these options."""
    arguments = [str(folder), "--outfile", str(file), *options]
    print(json.dumps([arguments, real_tokenizer]), file=_server().stdin, flush=True)
    failure = json.loads(_server().stdout.readline())
    assert not failure, failure
    return file


def _serve():
    answers, sys.stdout = sys.stdout, sys.stderr
    sys.path[:0] = [str(FOLDER), str(FOLDER / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import ModelBase, TextModel

    def as_published(*arguments, load=ModelBase.load_hparams, **options):
        """This converter predates the form in which transformers holds Gemma 4's config."""
        config = load(*arguments, **options)
        text = config.get("text_config", config)
        for block in (text.get("per_layer_config") or {}).values():
            text["global_head_dim"] = block["head_dim"]
            text["num_global_key_value_heads"] = block.get("num_key_value_heads")
        return config

    def with_tiny_tokenizer(self, vocab_only, prepare=TextModel.prepare_metadata):
        """It knows each real tokenizer by a hash, and expects some families to have theirs."""
        if not real_tokenizer:
            self.set_vocab, self.get_vocab_base_pre = self._set_vocab_gpt2, lambda _: "gpt-2"
        prepare(self, vocab_only)

    ModelBase.load_hparams = staticmethod(as_published)
    TextModel.prepare_metadata = with_tiny_tokenizer
    convert_hf_to_gguf.logging.disable()
    for line in sys.stdin:
        sys.argv[1:], real_tokenizer = json.loads(line)
        failure = None
        try:
            convert_hf_to_gguf.main()
        except (Exception, SystemExit):
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
