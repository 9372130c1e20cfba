"""Tables of where a model's bytes went, and where its error comes from."""

from collections import Counter
from collections.abc import Container
from itertools import chain

from bitfold.checkpoint.manifest import LayerEntry
from bitfold.config.layout import Target
from bitfold.report.text import Table

Entries = dict[str, LayerEntry]


def by_kind(names: Container[str], targets: dict[str, Target]) -> dict[str, dict[int, list[str]]]:
    """Group layer names by kind, and then by block number.

    The names of one kind differ only in the numbers of their block and their expert.
    """
    kinds: dict[str, dict[int, list[str]]] = {}
    for name in (name for name in targets if name in names):
        kind, number = name, "0"
        if block := targets[name].block:
            stack, _, number = block.rpartition(".")
            kind = f"{stack}.*{name.removeprefix(block)}".replace(
                f".{targets[name].expert}.", ".*."
            )
        kinds.setdefault(kind, {}).setdefault(int(number), []).append(name)
    return kinds


def _table(title: str, groups: dict[str, list[LayerEntry]]) -> Table:
    entries = [entry for group in groups.values() for entry in group]
    # Only a budget measures what each matrix costs.
    total = sum(entry.cost or 0 for entry in entries)
    header = [title, "Type", "Bytes"]
    if total:
        header.append("Share of the error")
    table = [header]
    for name, group in groups.items():
        counts = Counter(entry.scheme.label for entry in group).most_common()
        types = ", ".join(
            f"{count} × {label}" if len(group) > 1 else label for label, count in counts
        )
        table.append(
            [name, types, f"{sum(entry.scheme.nbytes(*entry.shape) for entry in group):,}"]
        )
        if total and any(entry.cost is None for entry in group):
            table[-1].append("not measured")
        elif total:
            table[-1].append(f"{sum(entry.cost or 0 for entry in group) / total:.2%}")
    return table


def kinds_table(entries: Entries, targets: dict[str, Target]) -> Table:
    groups = {
        kind: [entries[name] for name in chain(*by_block.values())]
        for kind, by_block in by_kind(entries, targets).items()
    }
    return _table("Matrices", groups)


def matrices_table(entries: Entries, targets: dict[str, Target]) -> Table:
    return _table("Matrix", {name: [entries[name]] for name in targets if name in entries})


def routes_table(routes: dict[str, list[int]]) -> Table:
    names = sorted(routes, key=lambda name: (len(name), name))  # block 2 before block 10
    rows = ([name, " ".join(map(str, routes[name]))] for name in names)
    return [["Experts", "Tokens of each, in their order"], *rows]
