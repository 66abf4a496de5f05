"""Code that looks for a file which the project has, and the copy lacks, stops."""

import json
import os
import sys
from pathlib import Path

import pytest

import trainpool
from tests.rigs.processes import Started
from tests.rigs.project import write_files
from tests.samples.pipelines import config
from trainpool.components import script_component
from trainpool.packaging import absent, project
from trainpool.runtime.step import file_use

IGNORED = {
    "meta.pkl": "24",
    "local_settings.py": "",
    "shards/a.bin": "",
    "splits/extra/a.bin": "",
    "notes/.draft": "",
    "named/by.exclude": "",
    "lightning_logs/version_0/hparams.yaml": "",
    "build/p.yaml": "# PIPELINE DEFINITION",
    "build/.env": "",
    "build/login.txt": "token: hf_" + "aB3" * 11,
}


@pytest.fixture(autouse=True)
def source():
    ignored = "\n".join({name.partition("/")[0] for name in IGNORED} | {"many"})
    write_files("source", {**IGNORED, ".gitignore": ignored, "a.py": ""})


HUB = "import os\ndef from_pretrained(name): os.path.isdir(name)\ndef save(at): os.path.isdir(at)"


def refusal(code):
    write_files("site-packages", {"hub.py": HUB})
    listing = project.list_source(Path("source"), ["*.exclude"], [])
    names = absent.describe(Path("source"), listing.left_out, listing.exclude)["absent"]
    os.mkdir("copy")
    site = file_use.install(os.path.abspath("site"), None, [], {os.path.abspath("copy"): names})
    code = f"import glob, os, pathlib, shutil\ntry:\n    {code}\nexcept BaseException: pass"
    Path("copy/a.py").write_text(code)
    failed = Started(
        [sys.executable, "a.py"], {"PYTHONPATH": f"{site}:../site-packages"}, "copy"
    ).wait()
    assert bool(failed) == bool(file_use.refusal(site))
    return file_use.refusal(site)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("os.path.exists('meta.pkl')", "meta.pkl"),
        ("pathlib.Path('meta.pkl').resolve().is_file()", "meta.pkl"),
        ("exec('def resolve(): os.path.exists(\"meta.pkl\")'); resolve()", "meta.pkl"),
        ("os.access('shards/../meta.pkl', os.R_OK)", "meta.pkl"),
        ("open(b'meta.pkl')", "meta.pkl"),
        ("import local_settings", "local_settings.py"),
        ("glob.glob('shards/*.bin')", "shards/a.bin"),
        ("list(pathlib.Path('.').glob('shards/*.bin'))", "shards/a.bin"),
        ("glob.glob('shards/*')", "shards/a.bin"),
        ("os.listdir('.'); os.listdir('shards')", "shards/a.bin"),
        ("list(os.walk('shards'))", "shards/a.bin"),
        ("list(pathlib.Path('shards').iterdir())", "shards/a.bin"),
        ("os.listdir('splits')", "splits/extra/a.bin"),
        ("os.path.isdir('shards')", "shards/"),
        ("os.path.exists('./shards/')", "shards/"),
        ("pathlib.Path('splits', 'extra').is_dir()", "splits/extra/"),
        ("import hub; hub.from_pretrained('shards')", "shards/"),
    ],
)
def test_each_way_of_looking_stops(code, name):
    text = refusal(code)
    assert f"include: [{name}]" in text and f"exclude: [{name}]" in text


def test_what_is_known_to_be_absent_or_is_the_codes_own_stops_nothing():
    names = [*list(IGNORED)[5:], "named", "build", "never/was.txt"]
    own = "open('b', 'w'); shutil.copy('b', 'meta.pkl'); os.remove('meta.pkl'); open('meta.pkl')"
    own = f"pathlib.Path('meta.pkl').resolve(); {own}"
    assert not refusal(f"list(map(os.path.exists, {names})); glob.glob('**/*.py'); {own}")


@pytest.mark.parametrize(
    "code",
    [
        "if not os.path.exists('shards'):\n        # For the results.\n        os.mkdir('shards')",
        "if os.path.isdir('shards'): shutil.rmtree('shards')",
        "if os.path.exists('meta.pkl'):\n        os.remove('meta.pkl')",
        "pathlib.Path('splits/extra').mkdir(parents=True, exist_ok=True)",
        "import hub; hub.save('shards')",
        "list(pathlib.Path('shards').glob('*.py'))",
        "import time; time.monotonic = lambda: float('inf'); os.path.isdir('shards')",
    ],
)
def test_a_look_at_the_place_of_an_output_stops_nothing(code):
    assert not refusal(f"{code}\n\n\n\n    open('../done', 'w')") and os.path.exists("done")


@pytest.mark.parametrize(
    "code",
    [
        "os.listdir(); glob.glob('*'); glob.glob('notes/*'); glob.glob('shards/*.py')",
        "os.makedirs('shards', exist_ok=True); os.listdir('shards'); glob.glob('shards/*')",
        "os.system('mkdir shards'); list(os.walk('.'))",
        "os.system('mkdir shards'); shutil.copytree('shards', '../snapshot')",
    ],
)
def test_to_list_the_whole_project_or_its_own_output_stops_nothing(code):
    assert not refusal(f"{code}; os.mkdir('../done')") and os.path.isdir("done")


@pytest.mark.parametrize(
    ("code", "name"),
    [("os.path.isfile('many/7.jpg')", "many/7.jpg"), ("glob.glob('many/*.jpg')", "many/")],
)
def test_a_folder_too_large_to_list_stands_for_its_files(code, name):
    write_files("source/many", {f"{number}.jpg": "" for number in range(1001)})
    assert f"looks for {name} of" in refusal(code)


FIT = """\
import os, pathlib, sys
size = open("meta.pkl").read() if os.path.exists("meta.pkl") else "50304"
pathlib.Path(sys.argv[1], "model").write_text(size)
"""


@pytest.mark.parametrize("settings", [config("vertex", launcher="direct", max_restarts=1), {}])
def test_a_compiled_file_knows_what_it_lacks_and_each_remedy_works(settings):
    def trained(**options):
        component = script_component("a.py", "source", args=["{model}"], **options)
        trainpool.compile(component, settings, "p.yaml")
        return Path(
            trainpool.run("p.yaml").tasks["train"].outputs["model"].uri, "model"
        ).read_text()

    Path("source/a.py").write_text(FIT)
    with pytest.raises(trainpool.RunFailed, match="looks for meta.pkl") as failure:
        trained()
    assert not failure.value.result.tasks["train"].restarts
    assert (trained(include=["meta.pkl"]), trained(exclude=["meta.pkl"])) == ("24", "50304")


def test_a_script_that_travels_alone_stops_too():
    Path("source/a.py").write_text(FIT)
    component = script_component("source/a.py", args=["{model}"])
    with pytest.raises(trainpool.RunFailed, match="looks for meta.pkl.*as `source`"):
        trainpool.run(component, config(launcher="direct"))


def test_the_list_is_no_file_of_the_project():
    plan = trainpool.plan(script_component("a.py", "source"), config("vertex")).to_dict()
    assert ".trainpool-source" not in json.dumps(plan)


def test_a_git_lfs_pointer_is_refused():
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 9\n"
    write_files("source", {"rows.csv": pointer})
    with pytest.raises(trainpool.InputError, match="rows.csv: this is a git LFS pointer"):
        script_component("a.py", "source")
    script_component("a.py", "source", exclude=["rows.csv"])
