import ast
import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from trainpool import runtime
from trainpool.compiler import registry_rules
from trainpool.components import builder
from trainpool.packaging import archive
from trainpool.packaging.bootstrap import boot_command, boot_source, program, runtime_archive
from trainpool.packaging.comments import without_comments
from trainpool.runtime.system.bootstrap import unpack

RUNTIME = Path(runtime.__file__).parent
SOURCES = sorted(RUNTIME.rglob("*.py"))
TRAVELLING = [*SOURCES, *sorted(Path(builder.__file__).parent.rglob("*.py"))]
TRAVELLING.append(Path(registry_rules.__file__))


def test_a_role_takes_only_what_it_needs():
    names = {Path(name).stem for name in runtime_archive("step", without=("local",)).files}
    assert {"agent", "exec_rank", "probe", "guard"} <= names and not {"local", "supervisor"} & names


def test_no_platform_would_change_the_text():
    sources = [boot_source(fetch) for fetch in ("from_input", "from_text", "from_launcher")]
    for source in [*sources, program("kubernetes/held_archive.py")]:
        assert "$" not in source and "{{" not in source
    assert not set("${}<>&\"'\\") & set(runtime_archive("step").text)


HELLO = archive.pack(
    {"trainpool_runtime/entrypoints/main.py": b"main = lambda folder: print('started')"}
)


def boot(inline, uri=""):
    given = {
        "inputs": {"artifacts": {f"trainpool-{HELLO.digest[:12]}": {"artifacts": [{"uri": uri}]}}}
    }
    command = [*boot_command(sys.executable, "main", HELLO, inline), json.dumps(given)]
    return subprocess.run(command, capture_output=True, text=True, env={"TMPDIR": os.getcwd()})


@pytest.mark.parametrize("inline", [True, False])
def test_it_starts_whatever_lies_in_the_working_directory(inline):
    Path("tarfile.py").write_text("raise SystemExit(9)")
    assert boot(inline, str(HELLO.path)).stdout == "started\n"


@pytest.mark.parametrize(
    ("data", "cause"), [(None, "No such file"), (HELLO.data[:-1], "altered or cut short")]
)
def test_a_missing_or_altered_runtime(data, cause):
    Path("archive").write_bytes(data) if data else None
    done = boot(False, "archive")
    assert done.returncode == 1 and cause in done.stderr and "trainpool upload" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../outside", tarfile.REGTYPE),
        ("a/../../outside", tarfile.REGTYPE),
        ("../folder-2/outside", tarfile.REGTYPE),
        ("{here}/outside", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_an_archive_cannot_write_outside_its_folder(workplace, name, kind):
    item, buffer = tarfile.TarInfo(name.format(here=workplace)), io.BytesIO()
    item.type, item.linkname = kind, ".."
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(item)
    crafted = archive.from_bytes(buffer.getvalue())
    with pytest.raises(OSError, match="leads outside"):
        unpack(crafted.digest, crafted.open(), f"{workplace}/folder")
    assert os.listdir() == []


def test_names_and_modes_come_through(workplace):
    names = [
        "a/b/c/é 日本 $x.py",
        "long/" * 40 + "name",
        os.fsdecode(b"latin-\xe9"),
        "run.sh",
        "empty",
    ]
    for number, name in enumerate(names):
        Path(str(number)).write_bytes(os.fsencode(name) * (name != "empty"))
    os.chmod("3", 0o4777)
    packed = archive.pack_files((name, str(number)) for number, name in enumerate(names))
    with packed.open() as file:
        unpack(packed.digest, file, f"{workplace}/out")
    assert [Path("out", name).read_bytes() for name in names] == [*map(os.fsencode, names[:4]), b""]
    assert [Path("out", name).stat().st_mode & 0o7777 for name in names[3:]] == [0o755, 0o644]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_it_imports_only_the_standard_library_and_torch(path):
    allowed = sys.stdlib_module_names | ({"torch"} if path.stem == "torchrun" else set())
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
        if isinstance(node, ast.Import):
            assert {alias.name.split(".")[0] for alias in node.names} <= allowed
        elif isinstance(node, ast.ImportFrom):
            inside = 0 < node.level <= len(path.relative_to(RUNTIME).parts)
            assert inside or (not node.level and node.module.split(".")[0] in allowed)


@pytest.mark.parametrize("path", TRAVELLING, ids=lambda path: path.name)
def test_the_code_that_travels_has_every_statement_on_its_own_line(path):
    def statements(source):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            is_block = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if is_block and ast.get_docstring(node):
                node.body = node.body[1:] or node.body
        return compile(tree, "", "exec")

    source = path.read_text()
    stripped = without_comments(source)
    assert statements(stripped) == statements(source)
    pairs = zip(stripped.split("\n"), source.split("\n"), strict=True)
    assert all(new in (old, "") for new, old in pairs)


def test_only_comments_and_docstrings_go():
    source = '"""Two\nlines."""\n# a comment\ntext = """\n# no comment\n"""\n'
    assert without_comments(source) == '\n\n\ntext = """\n# no comment\n"""\n'


def test_a_traceback_on_a_replica_names_a_line_of_the_repository():
    command = boot_command(sys.executable, "component", runtime_archive("component"), inline=True)
    done = subprocess.run(command, capture_output=True, text=True, env={"TMPDIR": os.getcwd()})
    name, number, text = re.findall(r'trainpool_runtime/(.*)", line (\d+).*\n *(.*)', done.stderr)[
        -1
    ]
    assert (RUNTIME / name).read_text().splitlines()[int(number) - 1].strip() == text
