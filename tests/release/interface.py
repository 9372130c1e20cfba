"""What users' programs and scripts can depend on, as plain data."""

import inspect

import bitfold
from bitfold.commands.main import make_parser
from bitfold.config.params import Params
from bitfold.config.reading import flatten


def _signature(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def python_names():
    """Each public name, with its arguments if it is a function."""
    found = {}
    for name in bitfold.__all__:
        value = getattr(bitfold, name)
        found[name] = _signature(value) if inspect.isfunction(value) else []
        for key, member in vars(value).items() if inspect.isclass(value) else ():
            if not key.startswith("_"):
                found[f"{name}.{key}"] = _signature(member) if inspect.isfunction(member) else []
    return found


def flags():
    """By command, each flag or positional argument with its count and default."""
    (commands,) = make_parser()._subparsers._group_actions
    return {
        name: {
            flag: [action.nargs, action.required, str(action.default)]
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for name, parser in commands.choices.items()
    }


def parameter_keys():
    return sorted(flatten(Params().model_dump()))
