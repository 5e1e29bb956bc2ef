"""Reduces a source file to the part that a digest covers, and lists that part's imports."""

import ast
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

from sgdlab.utils.digests import compute_digest

# "all" ignores only comments, docstrings and layout. "user" also ignores presentation methods and
# the arguments of raised exceptions. "package" also ignores all other messages and checks, which
# have no side effects in sgdlab's code.
Coverage = Literal["all", "user", "package"]
PRESENTATION_METHODS = ("figures", "presentation")
_MESSAGE_FUNCTIONS = ("print", "warn", "add_note")
# sgdlab's code that can change a run's result. The data's checksum covers the rest of `data`.
_NUMERICAL_MODULES = (
    *("core", "kernels", "linreg", "optim", "problems", "training"),
    *("data.prepared", "data.sources", "utils.global_state", "utils.seeds"),
)
_NON_NUMERICAL_MODULES = ("core.checkpoints", "core.presentation", "core.tasks")


class SourceSummary(NamedTuple):
    """The `digest` of a file's covered code, and the dotted names that this code imports."""

    digest: str
    imports: list[str]


def is_numerical(module: str) -> bool:
    """Return whether cache keys cover the dotted name `module`. They cover all of a user's."""

    def is_within(names: tuple[str, ...]) -> bool:
        return f"{module}.".startswith(tuple(f"sgdlab.{name}." for name in names))

    is_external = module.partition(".")[0] != "sgdlab"
    return is_external or (is_within(_NUMERICAL_MODULES) and not is_within(_NON_NUMERICAL_MODULES))


@cache
def summarize_source(source: bytes, coverage: Coverage) -> SourceSummary:
    """Return the digest and the imports of the part of `source` that `coverage` selects."""
    tree = ast.parse(source)
    if coverage != "all":
        _remove_non_numerical_code(tree, coverage)
    return SourceSummary(compute_digest(_serialize_node(tree)), list(_iterate_imports(tree)))


def _remove_non_numerical_code(parent: ast.AST, coverage: Coverage) -> None:
    if isinstance(parent, ast.Raise) and isinstance(parent.exc, ast.Call):
        parent.exc = parent.exc.func
    if isinstance(parent, ast.FunctionDef) and coverage == "package":
        parent.returns = None
        for argument in ast.walk(parent.args):
            # Triton compiles a `constexpr` argument into the kernel.
            if isinstance(argument, ast.arg) and "constexpr" not in ast.unparse(argument):
                argument.annotation = None
    for _, children in ast.iter_fields(parent):
        if isinstance(children, list):
            children[:] = [node for node in children if not _is_excluded(node, parent, coverage)]
            for node in children:
                if isinstance(node, ast.stmt | ast.excepthandler | ast.match_case):
                    _remove_non_numerical_code(node, coverage)


def _is_excluded(node: ast.AST, parent: ast.AST, coverage: Coverage) -> bool:
    if isinstance(node, ast.FunctionDef):
        if node.name in PRESENTATION_METHODS and isinstance(parent, ast.ClassDef):
            return any("Problem" in ast.unparse(base) for base in parent.bases)
        return "exclude_from_cache_key" in map(ast.unparse, node.decorator_list)
    if coverage != "package":
        return False
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        name = ast.unparse(node.value.func).rpartition(".")[2].lstrip("_")
        return name in _MESSAGE_FUNCTIONS or name.partition("_")[0] == "require"
    if isinstance(node, ast.ImportFrom):
        return not any(map(is_numerical, _iterate_imports(node)))
    return _is_type_checking_block(node)


def _is_type_checking_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def _serialize_node(node: Any) -> Any:
    """Unlike `ast.dump`, omit empty fields, to which each release of Python adds."""
    if isinstance(node, list):
        return [_serialize_node(item) for item in node if not _is_no_op(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _serialize_node(value) for name, value in ast.iter_fields(node)}
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [part for part in fields["values"] if part != "''"]
    return [type(node).__name__, {name: value for name, value in fields.items() if value}]


def _is_no_op(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)


def _iterate_imports(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        prefix = "." * node.level + (f"{node.module}." if node.module else "")
        yield from (prefix + alias.name for alias in node.names)
    elif not _is_type_checking_block(node):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from _iterate_imports(child)
