import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from trainpool import bundle, runtime
from trainpool.components import packing
from trainpool.minify import minify

SOURCES = sorted(Path(runtime.__file__).parent.glob("*.py"))
TRAVELLING = SOURCES + sorted(Path(packing.__file__).parent.glob("*/*.py"))


@pytest.mark.parametrize("entry", ["main", "kube_step"])
def test_each_compiled_role_fits_the_budget(entry):
    assert len(bundle.bundle(entry, frozenset())) <= bundle.BUDGET


def test_a_role_takes_only_what_it_needs():
    command = bundle.boot_command(sys.executable, "main", frozenset({"local"}))
    command[2] = command[2].replace("\nmain(folder)", "\nprint(folder)")
    unpacked = subprocess.check_output(command, text=True, env={"TMPDIR": os.getcwd()})
    names = {path.stem for path in Path(unpacked.strip()).rglob("*.py")}
    assert not set("${}<>&\"'\\") & set(command[3])
    assert {"keeper", "rank", "probe", "guard"} <= names and not {"local", "fleet"} & names


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_it_imports_only_the_standard_library_and_torch(path):
    allowed = sys.stdlib_module_names | ({"torch"} if path.stem == "torchrun" else set())
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
        if isinstance(node, ast.Import):
            assert {alias.name.split(".")[0] for alias in node.names} <= allowed
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 1 or node.module.split(".")[0] in allowed


@pytest.mark.parametrize("path", TRAVELLING, ids=lambda path: path.name)
def test_minifying_changes_no_code(path):
    def bare(source):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                node.body = node.body[bool(ast.get_docstring(node)) :] or [ast.Pass()]
                node.returns = None
            elif isinstance(node, ast.arg):
                node.annotation = None
        return ast.dump(tree)

    assert bare(minify(path.read_text())) == bare(path.read_text())
