"""Which column of a file plays which part in the fit."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpulsq.cli.header import tidy
from gpulsq.cli.messages import CommandError, Exit, listed, quoted
from gpulsq.cli.tables import Table

# What pandas calls its row numbers in Parquet, and after a round trip through CSV.
ROW_NUMBERS = re.compile(r"__index_level_\d+__|Unnamed: 0")


@dataclass(frozen=True)
class Roles:
    """Column names by part. `features` is None, for "all the others", until `resolve`."""

    targets: list[str]
    features: list[str] | None
    excluded: list[str]
    weights: list[str]  # none or one
    group: list[str]  # none or one
    clusters: list[str]

    @property
    def numbers(self) -> list[str]:
        return [*(self.features or []), *self.targets, *self.weights]

    @property
    def labels(self) -> list[str]:
        return [*self.group, *self.clusters]


def split_names(given: Sequence[str], known: Sequence[str] = ()) -> list[str]:
    """The names in arguments such as "a,b", unless that is itself the name of a column."""
    names: list[str] = []
    for name in map(tidy, given):
        names += [name] if name in known else map(tidy, name.split(","))
    return names


def resolve(asked: Roles, tables: Sequence[Table], intercept: bool) -> Roles:
    """The roles as exact names, each of which is in every file once."""
    first = tables[0]
    given = [*asked.numbers, *asked.labels, *asked.excluded]
    for table in tables:
        _adopt_case(table, [*map(tidy, given), *split_names(given)])
    roles = replace(
        asked,
        targets=split_names(asked.targets, first.names),
        features=split_names(asked.features or [], first.names),
        excluded=split_names(asked.excluded, first.names),
        clusters=split_names(asked.clusters, first.names),
    )
    for names in (roles.targets + (roles.features or []), roles.clusters):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise CommandError(Exit.USAGE, f"The options name {listed(repeated)} more than once.")
    if len(roles.clusters) > 2:
        raise CommandError(Exit.USAGE, "--cluster takes one column or two.")
    for table in tables:
        _require(table, roles.numbers + roles.labels)
    for name in roles.excluded:
        if name and not any(name in table.names for table in tables):
            raise _unknown(first, name)
    if asked.features is None:
        taken = {"", *roles.numbers, *roles.labels, *roles.excluded}
        taken |= {table.names[0] for table in tables if table.row_names}
        features = [name for name in first.names if name not in taken]
        roles = replace(roles, features=features)
        if index := next(filter(ROW_NUMBERS.fullmatch, features), None):
            raise CommandError(
                Exit.DATA,
                f"{first.path} has a column {quoted(index)}, where pandas keeps its row labels. "
                f"Pass --exclude {quoted(index)}, or choose columns with --features.",
            )
        for table in tables:
            if differing := sorted((set(table.names) ^ set(first.names)) - taken):
                raise CommandError(
                    Exit.DATA,
                    f"{first.path} and {table.path} differ: only one has {listed(differing)}. "
                    "Choose columns that every file has, with --features or --exclude.",
                )
            _require(table, roles.numbers)
    if intercept and "intercept" in (roles.features or []):
        raise CommandError(
            Exit.USAGE,
            f"{first.path} has a column named 'intercept', and the fit adds its own. Pass "
            "--no-intercept to use the file's, or --exclude intercept to leave it out.",
        )
    if not intercept and not roles.features:
        raise CommandError(Exit.USAGE, "There is nothing to fit: no features, and no intercept.")
    return roles


def _adopt_case(table: Table, wanted: Sequence[str]) -> None:
    """Give a column the user's spelling, if it is the only one that differs just in letter case."""
    named, folded = set(wanted), [name.casefold() for name in table.names]
    for name in sorted(named - set(table.names)):
        if folded.count(name.casefold()) == 1:
            at = folded.index(name.casefold())
            if table.names[at] not in named:
                table.names[at] = name


def _require(table: Table, names: Sequence[str]) -> None:
    counts = Counter(table.names)
    for name in names:
        if not name or not counts[name]:
            raise _unknown(table, name)
        if counts[name] > 1:
            raise CommandError(
                Exit.DATA,
                f"{table.path} has {counts[name]} columns named {quoted(name)}. Give each its own "
                "name, or leave them out with --exclude.",
            )


def _unknown(table: Table, name: str) -> CommandError:
    import difflib

    by_case = {known.casefold(): known for known in table.names}
    close = difflib.get_close_matches(name.casefold(), by_case, 1)
    advice = f" Did you mean {quoted(by_case[close[0]])}?" if close else ""
    if any("\0" in known for known in table.names):
        advice += " It may be UTF-16: try --encoding utf-16-le or utf-16-be."
    elif len(table.names) == 1:
        advice += " If that is several, name the --separator."
    return CommandError(
        Exit.USAGE,
        f"{table.path} has no column {quoted(name)}. It has {listed(table.names)}.{advice}",
    )
