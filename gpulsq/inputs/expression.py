"""What the text of a factor, such as `x`, `np.log(x)` or `C(g)`, tells without running it."""

import ast
import re
from collections import Counter
from typing import Any

from formulaic.utils.code import sanitize_variable_names

from gpulsq.errors import InputError

HANDLES_NULLS = re.compile(r"\b(fillna|[bf]fill|nan_to_num|(is|not)(na|nan|null|finite))$")
STATISTIC = re.compile(r"(nan)?(mean|median|mode|std|var|min|max|sum|quantile|percentile)")


class Expression:
    """A factor's text, and the names in it."""

    def __init__(self, factor: Any) -> None:
        self.text: str = factor.expr
        self.is_name = factor.eval_method.value == "lookup"
        self._aliases: dict[str, str] = {}  # of the names in backticks
        code = "" if self.is_name else sanitize_variable_names(self.text, {}, self._aliases)
        tree = ast.parse(code)
        nodes = list(ast.walk(tree))
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        self._called = [call.func for call in calls]
        self.calls = set(map(ast.unparse, self._called))  # in full, as in np.log
        self.functions = {node.id for node in self._called if isinstance(node, ast.Name)}
        uses = Counter([self.text] if self.is_name else self._values_in(tree))
        self.values = set(uses)  # may be columns
        fills = [call for call in calls if HANDLES_NULLS.search(ast.unparse(call.func))]
        self.filled = {name for call in fills for name in self._values_in(call)}
        self.indexes = any(
            isinstance(node, ast.Subscript | ast.Attribute | ast.MatMult)
            and node not in self._called
            for node in nodes
        )
        self.summarised: set[str | None] = set()  # as in x.mean() or np.mean(x)
        compared: Counter[str | None] = Counter()
        for node in nodes:
            match node:
                case ast.Compare(left, _, others):
                    compared.update(map(self._name_of, [left, *others]))
                case ast.Call(ast.Attribute(owner, "isin" | "between")):
                    compared[self._name_of(owner)] += 1
                case ast.Call(ast.Attribute(owner, method), given) if STATISTIC.fullmatch(method):
                    self.summarised.update(map(self._name_of, [owner, *given[:1]]))
                case ast.BinOp(_, ast.BitXor(), ast.Constant(power)) if power != 1:
                    raise InputError(f"In {self.text}, ^ is not a power. Write ** for one.")
        self.only_compared = {name for name in uses if uses[name] == compared[name]}

    def _name_of(self, node: ast.AST) -> str | None:
        match node:
            case ast.Name(name) if node not in self._called:
                return self._aliases.get(name, name)
            case ast.Call(ast.Name("Q"), [ast.Constant(quoted)]):
                return str(quoted)
        return None

    def _values_in(self, tree: ast.AST) -> list[str]:
        return [name for name in map(self._name_of, ast.walk(tree)) if name is not None]
