"""Parsing a formula into terms, and the limits on what it may expand to."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import formulaic
from formulaic.parser import DefaultFormulaParser

from gpulsq.errors import InputError

# What a formula may add to the columns that it reads. The numbers take 8 GiB.
MOST_COLUMNS, MOST_NUMBERS = 5000, 1 << 30
# To expand (a + b + ...)**p the parser forms every product of p terms, in every order.
MOST_PRODUCTS = 1_000_000
# Each category in a:b:c:... doubles the subsets that it adds. formulaic takes their cube in time.
MOST_NEW_SUBSETS = 2**8
COLUMN_ONE = "the column named 1"  # under its own name, the parser merges it with the intercept


def parse(text: str, spare: Sequence[Any], intercept: bool) -> tuple[list[Any], list[Any]]:
    """The terms of the left side and of the right. A dot stands for the `spare` columns."""
    names = [COLUMN_ONE if str(name) == "1" else str(name) for name in spare]
    context = {"__formulaic_variables_available__": names}
    try:
        if any(symbol in text for symbol in "*:^"):
            _count_terms(DefaultFormulaParser().get_ast(text, context=context), len(spare))
        parsed = formulaic.Formula(text, _context=context)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise InputError(f"The formula {text!r} cannot be read: {error}") from error
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not all(isinstance(side, formulaic.SimpleFormula) for side in (left, right)) or not left:
        raise InputError(f"The formula {text!r} must have the form 'y ~ x + z'.")
    assert right is not None
    if "`1`" in text or any(f.expr == COLUMN_ONE for term in right for f in term.factors):
        raise InputError(
            "A formula would take the column named 1 for the intercept. Rename it, or write Q('1')."
        )
    return list(left), [term for term in right if intercept or str(term) != "1"]


def _count_terms(node: Any, spare: int) -> int:
    """The most terms that a node can give. Refuses a product that would take long to expand."""
    total = 0
    while hasattr(node, "operator") and node.operator.symbol == "+" and len(node.args) == 2:
        total, node = total + _count_terms(node.args[1], spare), node.args[0]  # sums may be long
    if not hasattr(node, "operator"):
        return total + 1
    symbol, counts = node.operator.symbol, [_count_terms(part, spare) for part in node.args]
    if symbol == ".":
        return total + spare
    if symbol not in ("*", ":", "**", "^"):
        return total + sum(counts)
    found = products = counts[0] * counts[1]
    if symbol in ("**", "^") and (power := getattr(node.args[1], "token", "")).isdecimal():
        # A power of one term costs too, and past 64 any power is over the limit.
        degree = min(int(power), 64)
        products = max(counts[0], 2) ** degree
        found = sum(math.comb(counts[0], size) for size in range(1, degree + 1))
    if found > MOST_COLUMNS + max(counts) or products > MOST_PRODUCTS:
        raise InputError(
            f"The formula's {symbol!r} multiplies out to too many terms: the limit is "
            f"{MOST_COLUMNS:,} new columns, from {MOST_PRODUCTS:,} products. Name the interactions "
            "that you need, or lower the power."
        )
    return total + found + sum(counts) * (symbol == "*")


def check_size(
    terms: Sequence[Any], widths: Mapping[str, int], coded: set[str], rows: int, read: int
) -> int:
    """The number of columns, if it is within the limits.

    `widths` are the factors' columns or, for those that are `coded`, their levels. `read` is how
    many of the frame's columns the terms use.
    """
    most = read + min(MOST_COLUMNS, MOST_NUMBERS // max(rows, 1)) + 1  # and the intercept
    # Each set of categories in a term adds its contrasts, unless another term already has.
    blocks: dict[frozenset[str], int] = {}
    sizes = {}
    for term in terms:
        names = [factor.expr for factor in term.factors if factor.expr in widths]
        categories = [name for name in names if name in coded]
        others = [name for name in names if name not in coded]
        sizes[term] = math.prod(max(widths[name], 1 + (name in coded)) for name in names)
        if sizes[term] > most:
            _refuse(term, sizes[term], widths, coded, rows)
        before = len(blocks)
        for count in range(len(categories) + 1):
            for some in combinations(categories, count):
                block = frozenset((*some, *others))
                blocks[block] = math.prod(widths[name] - (name in coded) for name in block)
        if len(blocks) - before > MOST_NEW_SUBSETS:
            raise InputError(
                f"The term {term} crosses over 8 categories. Join them into one column, or write * "
                "in place of : so that their lower terms are there too."
            )
    if sum(blocks.values()) > most:
        _refuse(max(sizes, key=sizes.__getitem__), sum(blocks.values()), widths, coded, rows)
    return sum(blocks.values())


def check_width(name: str, columns: int, rows: int) -> None:
    """Before a transform makes that many columns."""
    if columns - 1 > min(MOST_COLUMNS, MOST_NUMBERS // max(rows, 1)):
        raise InputError(f"{name} would make {columns:,} columns. {_limit(rows)} Ask for fewer.")


def _refuse(term: Any, columns: int, widths: Mapping[str, int], coded: set[str], rows: int) -> None:
    levels = [f"{f.expr} has {widths[f.expr]:,} levels" for f in term.factors if f.expr in coded]
    cause, remedy = f"Its widest term is {term}", "Use fewer terms"
    if levels:
        cause += f", where {' and '.join(levels)}"
        remedy = "If a column holds numbers, convert it; otherwise merge rare levels, use groups="
    raise InputError(
        f"The formula expands to {columns:,} columns or more. {cause}. {_limit(rows)} {remedy}, "
        "or build the columns yourself and pass them as X."
    )


def _limit(rows: int) -> str:
    most = min(MOST_COLUMNS, MOST_NUMBERS // max(rows, 1))
    return f"On {rows:,} rows a formula may add {most:,} columns to those that it reads."
