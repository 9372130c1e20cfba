"""The command line. Each command imports what it needs, so that --help answers at once."""

import argparse
import io
import sys
from functools import partial
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any

from bitfold.errors import BitfoldError, explaining_limits, suggest


class _Once(argparse.Action):
    """Stores an option's value, and refuses a different second one. argparse keeps the last."""

    earlier: Any = None

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        if self.earlier not in (None, values):
            raise argparse.ArgumentError(self, f"takes one value, not {self.earlier} and {values}")
        self.earlier = values
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _Once)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Suggest the nearest name for a mistyped command or option, before any other complaint."""
        words = list(takewhile("--".__ne__, sys.argv[1:] if args is None else args))
        options = [option for action in self._actions for option in action.option_strings]
        if commands := next((a.choices for a in self._actions if a.dest == "command"), None):
            for word in words[:1]:
                if not word.startswith("-") and word not in commands:
                    self.error(f"there is no command {word}.{suggest(word, commands)}")
        else:
            for name in (word.partition("=")[0] for word in words if " " not in word):
                if name.startswith("--") and not any(o.startswith(name) for o in options):
                    self.error(f"there is no option {name}.{suggest(name, options)}")
        return super().parse_known_args(args, namespace)


def make_parser() -> argparse.ArgumentParser:
    """Return a parser for one command line only: its options remember the values they saw."""
    parser = _Parser(
        prog="bitfold",
        description="Shrink and fine-tune language models. Start with `bitfold quantize`.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(module: str, name: str, purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(module=module)
        return subparser

    quantize = command("quantize", "quantize", "make a smaller model, and measure what that cost")
    plan = command("plan", "plan", "say what `quantize` would do and take, without the weights")
    for subparser in quantize, plan:
        _add_run_options(subparser, needs_output=subparser is quantize)
    plan.add_argument("--json", action="store_true", help="print JSON instead of tables")

    judge = command("eval", "eval", "score anyone's files of a model against the original")
    judge.add_argument("original", metavar="ORIGINAL", help="a hub id or a folder")
    judge.add_argument(
        "candidate", nargs="+", metavar="CANDIDATE", help="a folder, a hub id or a GGUF file"
    )
    repeatable = partial(judge.add_argument, action="append", default=[])
    repeatable("--data", metavar="SOURCE", help="text to score: a file, a folder or hub:NAME")
    repeatable("-S", "--set-param", metavar="KEY=VALUE", help="such as perplexity.max_windows=32")
    judge.add_argument(
        "--gguf-from", metavar="FLOAT.gguf", help="a float GGUF, for other architectures' files"
    )
    judge.add_argument("--json", action="store_true", help="print JSON instead of a table")

    init = command("project", "init", "make a git and DVC project that runs the pipeline")
    init.add_argument("folder", type=Path, metavar="DIR")
    init.add_argument("--recipe", metavar="NAME", help="start from this recipe")

    use = command("project", "use", "write a recipe into params.yaml, or list the recipes")
    use.add_argument("name", nargs="?", metavar="NAME")

    command("results", "summary", "print the original against the final model")

    generate = command("results", "generate", "continue a prompt with the final model")
    generate.add_argument("prompt")
    generate.add_argument("--max-new-tokens", type=_positive, default=64, metavar="N")
    generate.add_argument("--chat", action="store_true", help="wrap it in the chat template")

    gate = command("results", "gate", "fail if metrics/ is worse than at a git revision")
    gate.add_argument("revision", metavar="REV")
    gate.add_argument(
        "--trust-metrics", action="store_true", help="do not check that they are of today's run"
    )

    verify = command("verify", "verify", "check that an export is the model that was measured")
    verify.add_argument("path", type=Path, metavar="PATH", help="or a checkpoint, or a project")

    data = command("data", "data", "show training rows as the model will see them")
    data.add_argument("source", nargs="*", metavar="SOURCE", help="default: data.train")
    data.add_argument("--model", help="a hub id or a folder; default: model.name")
    data.add_argument("--rows", type=_positive, default=3, metavar="N", help="default: 3")
    data.add_argument("-S", "--set-param", action="append", default=[], metavar="KEY=VALUE")

    compare = command(
        "experiments", "compare", "chart quality against bytes over the DVC experiments"
    )
    compare.add_argument("--metric", default="perplexity.kl", help="default: %(default)s")
    compare.add_argument("--all-commits", action="store_true", help="not only those on HEAD")

    seeds = command(
        "experiments", "seeds", "run several seeds as DVC experiments; print mean ± deviation"
    )
    seeds.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: params.yaml as it is")
    seeds.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N")
    seeds.add_argument("--csv", type=Path, default=Path("artifacts/seeds.csv"), metavar="FILE")
    seeds.add_argument("--overwrite", action="store_true", help="replace that file")
    return parser


def _add_run_options(parser: argparse.ArgumentParser, needs_output: bool) -> None:
    repeatable = partial(parser.add_argument, action="append", default=[])
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=needs_output,
        metavar="DIR",
        help="the folder to write",
    )
    repeatable("--recipe", metavar="NAME", help="such as quick; `bitfold use` lists them")
    repeatable(
        "--format", help="compressed-tensors (the default), gguf, mlx, dense, peft or bitfold"
    )
    sizes = parser.add_argument_group("sizes", "Repeat these, and mix them, for several files.")
    size = partial(sizes.add_argument, action="append", type=_number)
    size("--max-mb", metavar="MB", help="the best file of this many million bytes")
    size("--max-gb", metavar="GB", help="the same, in thousands of those")
    size("--type", type=str.upper, help="a preset such as Q4_K_M, or a type such as FP8 or NVFP4")
    size("--fit", metavar="GB", help="the largest GGUF that llama.cpp runs in this memory")
    sizes.add_argument("--context", type=_positive, metavar="TOKENS", help="for --fit; 8192")
    parser.add_argument("--bits", type=_number, metavar="N", help="1, 1.58, or 2 to 8")
    repeatable(
        "--data",
        metavar="SOURCE",
        help="your text, to calibrate on too: a file, a folder or hub:NAME",
    )
    parser.add_argument("--only-data", action="store_true", help="calibrate on nothing else")
    parser.add_argument(
        "--gguf-from",
        metavar="FLOAT.gguf",
        help="a float GGUF of the model, for any architecture that llama.cpp runs",
    )
    parser.add_argument("--mmproj", metavar="FILE", help="your own projector, to ship unchanged")
    repeatable("-S", "--set-param", metavar="KEY=VALUE", help="set any key of params.yaml")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("should be a whole number, 1 or more")
    return int(text)


def _number(text: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError("should be a number") from None


def main(arguments: list[str] | None = None) -> None:
    options = vars(make_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that know only ASCII
    try:
        with explaining_limits(command := options.pop("command"), "the command again"):
            module = import_module(f"{__package__}.{options.pop('module')}")
            getattr(module, command)(**options)
    except BitfoldError as error:
        sys.exit(f"error: {error}")
