import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.rigs.project import track, write_files
from trainpool import InputError
from trainpool.packaging import source_size
from trainpool.packaging.sources import list_folder, why_left_out

KEY = "-----BEGIN PRIVATE KEY-----"


@pytest.mark.parametrize("where", ["a repository", "no repository", "an ignored folder"])
def test_what_may_leave_this_machine(where):
    files = {
        "train.py": "",
        "lib/model.py": "",
        "lib/.gitignore": "!keep.log",
        "lib/keep.log": "",
        ".gitignore": "*.log\ndata/\n",
        "run.log": "",
        "data/rows": "",
        "__pycache__/train.pyc": "",
        "env/pyvenv.cfg": "",
        ".env": "",
        "lib/.env.production": "",
        "id_ed25519": "",
        "server.pem": "",
        "account.json": f'{{"private_key": "{KEY}\\nabc"}}',
        "../outside": "",
    }
    for name, text in files.items():
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        Path("source", name).write_text(text)
    links = {
        "in": "train.py",
        "out": "../outside",
        "up": "..",
        "sly": ".env",
        "loop": ".",
        "to-lib": "lib",
    }
    for name, target in links.items():
        Path("source", name).symlink_to(target)
    if where != "no repository":
        subprocess.run(["git", "init", "-q"], check=True)
        Path(".gitignore").write_text("source" * (where == "an ignored folder"))
    listing = list_folder(Path("source"))
    in_lib = [
        f"{lib}/{name}"
        for lib in ("lib", "to-lib")
        for name in (".gitignore", "keep.log", "model.py")
    ]
    assert list(listing.files) == sorted([".gitignore", "in", "train.py", *in_lib])
    assert listing.withheld["out"] == "a link that leads outside"
    assert listing.withheld["account.json"] == "it holds a private key"


TREE = {
    ".gitignore": "data/\n*.log\n",
    "train.py": "",
    "notes.ipynb": "",
    "assets/logo.png": "",
    "assets/font/a.ttf": "",
    "data/vocab.bin": "",
    "data/small/rows.csv": "",
    "data/small/old.ipynb": "",
    "run.log": "",
}


@pytest.mark.parametrize("tracked", [True, False], ids=["git", "no git"])
@pytest.mark.parametrize(
    ("exclude", "include", "gone", "added"),
    [
        (["*.ipynb", "assets/"], [], ["notes.ipynb", "assets/logo.png", "assets/font/a.ttf"], []),
        (["./assets/font"], ["data/vocab.bin"], ["assets/font/a.ttf"], ["data/vocab.bin"]),
        (["assets/*", "!assets/logo.png"], ["*.bin"], ["assets/font/a.ttf"], ["data/vocab.bin"]),
        (["*.ipynb"], ["./data/small/"], ["notes.ipynb"], ["data/small/rows.csv"]),
        (["data/"], ["data/small"], [], ["data/small/rows.csv", "data/small/old.ipynb"]),
        (["assets/"], ["assets/font/a.ttf", "run.log"], ["assets/logo.png"], ["run.log"]),
        (["data/small/"], ["data/"], [], ["data/vocab.bin"]),
    ],
)
def test_exclude_and_include(tracked, exclude, include, gone, added):
    write_files("source", TREE)
    track("source") if tracked else None
    listing = list_folder(Path("source"), exclude, include)
    usual = {name for name in TREE if not name.startswith(("data/", "run"))}
    assert set(listing.files) == usual - set(gone) | set(added)
    for name in TREE.keys() - listing.files.keys():
        assert why_left_out(name, listing.left_out) in ("git ignores it", "`exclude` names it"), (
            name
        )


def test_a_repository_inside_another_follows_its_own_rules():
    write_files("source", {"a.py": "", "lib/b.py": "", "lib/c.log": "", "lib/.gitignore": "*.log"})
    track("source/lib")
    subprocess.run(["git", "init", "-q", "source"], check=True)
    assert list(list_folder(Path("source")).files) == ["a.py", "lib/.gitignore", "lib/b.py"]


@pytest.mark.parametrize(
    ("include", "message"),
    [
        (".env", "cannot be copied: it may hold secrets. Secrets go in secret_env"),
        ("data/.env", "cannot be copied: it may hold secrets"),
        ("data/account.json", "cannot be copied: it holds a private key"),
        ("data/vocab.bni", "matches no file"),
    ],
)
def test_include_does_not_lift_the_guard(include, message):
    secrets = {".env": "A=1", "data/.env": "A=1", "data/account.json": f"{KEY}\n"}
    write_files("source", {**TREE, **secrets})
    with pytest.raises(InputError, match=message):
        list_folder(Path("source"), [], [include])
    listing = list_folder(Path("source"), [], ["data/"])
    assert secrets.keys() == listing.withheld.keys() and not secrets.keys() & listing.files.keys()


@pytest.mark.parametrize(
    ("large", "cure"),
    [
        ({"runs/a/w.pt": 400, "runs/b/w.pt": 400, "lib/data/x": 100}, ["/runs/"]),
        ({"lib/data/x": 600, "runs/w.pt": 501}, ["/lib/data/", "/runs/"]),
        ({"lib/1.pt": 300, "lib/2.pt": 300}, ["/lib/*.pt"]),
        ({"[old] model.pt": 600}, [r"/\[old\] model.pt"]),
    ],
)
def test_a_folder_that_is_too_large_is_refused_with_an_exclude_that_works(large, cure):
    write_files("source", dict.fromkeys(["train.py", "lib/model.py", *large], ""))
    track("source")
    for name, mib in large.items():
        os.truncate(f"source/{name}", mib << 20)
    with pytest.raises(InputError, match=r"may have 500 MiB .* The largest parts: \S") as refusal:
        list_folder(Path("source"), limited=True)
    assert json.loads(re.search(r"exclude: (\[.*\])\.", str(refusal.value))[1]) == cure
    assert {"train.py", "lib/model.py"} <= list_folder(Path("source"), cure, [], True).files.keys()


def test_too_many_files_are_not_all_counted(monkeypatch):
    monkeypatch.setattr(source_size, "FILES", 20)
    write_files("source", {"a.py": "", **{f"images/{n // 10}/{n}.jpg": "" for n in range(200)}})
    with pytest.raises(InputError, match=r'at least 0 B in 31 files.*exclude: \["/images/"\]'):
        list_folder(Path("source"), limited=True)


def test_an_ignored_folder_need_not_be_readable(monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("pgdata"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    write_files("source", {".gitignore": "pgdata/", "pgdata/a": ""})
    # Rights would not stop root.
    monkeypatch.setattr(os, "scandir", scandir)
    assert list_folder(Path("source")).left_out == {"pgdata/": "git ignores it"}
