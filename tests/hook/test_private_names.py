"""torch's private names change between releases, so they are all used in one place."""

import ast
import re
from pathlib import Path

import torch.distributed  # noqa: F401

import fr_otel
from fr_otel.hook.torch import native, recorders

PACKAGE = Path(fr_otel.__file__).parent
OF_TUPLES = {"_replace", "_asdict", "_fields", "_field_defaults", "_make"}


def private_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    used = [node for node in nodes if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)]
    own = {
        node.attr for node in used if ast.unparse(node.value) in ("self", "super()", "os", "sys")
    } | OF_TUPLES
    return [f"{path.relative_to(PACKAGE)}: {ast.unparse(node)}" for node in used if node.attr not in own]


def test_no_private_name_of_another_package_is_used_outside_hook_torch():
    found = [name for path in PACKAGE.rglob("*.py") for name in private_names(path)]
    assert found and [name for name in found if not name.startswith("hook/torch/")] == []


def test_with_native_dumps_off_the_binding_gives_the_same_dump(monkeypatch):
    direct = recorders.find("gloo")
    monkeypatch.setattr(native, "enabled", False)
    bound = recorders.find("gloo")
    assert (direct.frees_gil, bound.frees_gil) == (True, False) and direct.ring() == bound.ring()
