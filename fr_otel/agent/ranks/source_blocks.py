"""Reads the job's source files for the branches and loops around some lines, and for the locks at a stack's.

Of the source's text only conditions leave this module, with their secrets hidden. Every function here may
block, as the source may be on a file system that hangs.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.history import Branch, BranchKind
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Block, BlockKind
from fr_otel.runfolder import files
from fr_otel.scrub import scrubbed

T = TypeVar("T")

_MOST_BYTES = 1 << 20
_MOST_FRAMES = 8
_MOST_BRANCHES = 150
_LONGEST_TEXT = 120
_ABOUT_LOCK = re.compile(r"(?i)(?<!b)(?<![^f]c)lock|mutex|semaphore|\.acquire\b")
_ABOUT_GROUP = re.compile(r"(?i)group|(?<![a-z])pg(?![a-z])")
_EXITS = {ast.Return: BranchKind.RETURN, ast.Break: BranchKind.BREAK, ast.Continue: BranchKind.CONTINUE}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


class _Scope(NamedTuple):
    """What lies around a statement."""

    function: str
    # The last lines of the function, and of the innermost loop.
    function_end: int
    loop_end: int = 0
    condition: ast.If | None = None


class _Found(NamedTuple):
    kind: BranchKind
    function: str
    # The `if` or the loop.
    node: ast.stmt | ast.expr
    first_line: int
    last_line: int


def _end(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def _is_the_main_guard(test: ast.expr) -> bool:
    """Whether this is `__name__ == "__main__"`, which holds on every rank that runs the script."""
    return isinstance(test, ast.Compare) and isinstance(test.left, ast.Name) and test.left.id == "__name__"


def _branches_in(node: ast.AST, scope: _Scope) -> Iterator[_Found]:
    name = scope.function
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        scope = _Scope(node.name, _end(node))
    elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
        yield _Found(BranchKind.LOOP, name, node, node.lineno, _end(node.body[-1]))
        scope = scope._replace(loop_end=_end(node.body[-1]), condition=None)
    elif isinstance(node, ast.Assign | ast.Expr | ast.Return) and isinstance(node.value, _COMPREHENSIONS):
        # One that is only a part of its statement need not hold the call that the line makes.
        yield _Found(BranchKind.LOOP, name, node.value, node.lineno, _end(node))
    elif isinstance(node, ast.If) and not _is_the_main_guard(node.test):
        for kind, arm in ((BranchKind.IF, node.body), (BranchKind.ELSE, node.orelse)):
            if arm:
                yield _Found(kind, name, node, arm[0].lineno, _end(arm[-1]))
        scope = scope._replace(condition=node)
    elif (leaves := _EXITS.get(type(node))) and scope.condition:
        last = scope.function_end if leaves is BranchKind.RETURN else scope.loop_end
        yield _Found(leaves, name, scope.condition, _end(scope.condition) + 1, last)
    for child in ast.iter_child_nodes(node):
        yield from _branches_in(child, scope)


def _number_in(test: ast.expr) -> int | None:
    """The 0 of `x == 0`, `x != "0"` or `x == 0 and y`."""
    if isinstance(test, ast.BoolOp):
        numbers = [number for part in test.values if (number := _number_in(part)) is not None]
        return numbers[0] if len(numbers) == 1 else None
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.NotEq):
        given = (str(side.value) for side in (test.left, *test.comparators) if isinstance(side, ast.Constant))
        return next((int(text) for text in given if re.fullmatch("[0-9]{1,7}", text)), None)
    return None


def _as_branch(found: _Found, file: str) -> Branch:
    node, number = found.node, None
    if isinstance(node, ast.If):
        text, number = f"if {ast.unparse(node.test)}:", _number_in(node.test)
        text += f" {found.kind.value}" if found.kind in _EXITS.values() else ""
    elif isinstance(node, ast.While):
        text = f"while {ast.unparse(node.test)}:"
    elif isinstance(node, ast.For | ast.AsyncFor):
        target = ast.unparse(node.target)
        target = target[1:-1] if isinstance(node.target, ast.Tuple) else target
        text = f"for {target} in {ast.unparse(node.iter)}:"
    else:
        text = ast.unparse(node)
    frame = Frame(found.function, file, node.lineno)
    return Branch(found.kind, frame, text, found.first_line, found.last_line, number)


def _blocks_in(node: ast.AST) -> Iterator[tuple[BlockKind, int, int]]:
    if isinstance(node, ast.With):
        # Whatever its name, an object that blocks in `with` and has no Python code is a lock.
        entered = (item.context_expr for item in node.items)
        if any(not isinstance(one, ast.Call) or _ABOUT_LOCK.search(ast.unparse(one)) for one in entered):
            yield BlockKind.LOCK, node.lineno, node.lineno
    elif isinstance(node, ast.Expr | ast.Assign | ast.Return):
        calls = [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]
        given = (one for call in calls for one in (*call.args, *call.keywords))
        if isinstance(node, ast.Expr) and any(_ABOUT_LOCK.search(ast.unparse(call.func)) for call in calls):
            yield BlockKind.LOCK, node.lineno, _end(node)
        elif any(_ABOUT_GROUP.search(ast.unparse(one)) for one in given):
            yield BlockKind.SUBGROUP, node.lineno, _end(node)


def _found_in(file: str, search: Callable[[ast.Module], Iterable[T]]) -> list[T]:
    """Searches a file's syntax tree.

    That takes many times the room of its source, so only what is found is kept.
    """
    try:
        return list(search(ast.parse(files.read(Path(file), _MOST_BYTES)[0])))
    except (OSError, ValueError, SyntaxError, RecursionError):
        return []


@lru_cache(maxsize=64)
def _branches_of(file: str) -> list[Branch]:
    module = _Scope("<module>", 0)
    return _found_in(file, lambda tree: (_as_branch(found, file) for found in _branches_in(tree, module)))


@lru_cache(maxsize=32)
def _blocks_of(file: str) -> list[tuple[BlockKind, int, int]]:
    return _found_in(file, lambda tree: (block for node in ast.walk(tree) for block in _blocks_in(node)))


def branches_around(frames: Sequence[Frame]) -> tuple[Branch, ...]:
    """Where there are too many, those around the first frames are kept."""
    found = dict.fromkeys(
        branch
        for frame in frames
        for branch in _branches_of(frame.file)
        if branch.frame.function == frame.function and branch.first_line <= frame.line <= branch.last_line
    )
    return tuple(one._replace(text=scrubbed(one.text, _LONGEST_TEXT)) for one in list(found)[:_MOST_BRANCHES])


def blocks_around(stack: Sequence[Frame]) -> tuple[Block, ...]:
    return tuple(
        Block(kind, frame, first, last)
        for frame in users_frames(stack)[:_MOST_FRAMES]
        for kind, first, last in _blocks_of(frame.file)
        if first <= frame.line <= last and (kind is not BlockKind.LOCK or frame == stack[0])
    )
