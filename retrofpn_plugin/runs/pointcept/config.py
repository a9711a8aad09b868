"""Parses the `config.py` that Pointcept saves with a run, without executing it and without Pointcept."""

import ast
from pathlib import Path
from typing import Any

from ...utils.errors import InputError


class _DictCallTransformer(ast.NodeTransformer):
    """Rewrites Pointcept's dict(a=1) as {"a": 1}, which `ast.literal_eval` accepts."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not (isinstance(node.func, ast.Name) and node.func.id == "dict"):
            return node
        keys: list[ast.expr | None] = [ast.Constant(keyword.arg) for keyword in node.keywords]
        return node.args[0] if node.args else ast.Dict(keys, [keyword.value for keyword in node.keywords])


def read_config(path: Path) -> dict[str, Any]:
    """Return the file's variables. Raises `InputError` unless every statement assigns a literal."""
    try:
        statements: list[Any] = _DictCallTransformer().visit(ast.parse(path.read_bytes())).body
        return {statement.targets[0].id: ast.literal_eval(statement.value) for statement in statements}
    except (SyntaxError, ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{path} is not a config as Pointcept saves it with a run: {error}") from error
