"""What each training component carries of this package."""

import ast
from pathlib import Path

import pytest

from trainpool import components
from trainpool.components.user_modules import imports_in
from trainpool.packaging.component import parts_of

ROOT = Path(components.__file__).parent
OURS = "trainpool/components/"
# A classifier overrides the methods that import these.
NOT_CALLED = {"llm/chat/shapes.py", "llm/chat/tokenizing.py"}


def carried(component):
    (part,) = parts_of(component.component_spec.implementation.container.command, "")[1]
    files = part.archive.read()
    return {name.removeprefix(OURS): files[name] for name in files if name.startswith(OURS)}


def imported(name, text):
    package = (OURS + name).rpartition("/")[0].replace("/", ".")
    for each in imports_in(ast.parse(text), package, name):
        path = each.module.replace(".", "/")
        assert path.startswith(OURS) or not path.startswith("trainpool"), each
        for file in (f"{path}.py", f"{path}/__init__.py"):
            if file.startswith(OURS) and (ROOT / file.removeprefix(OURS)).exists():
                yield file.removeprefix(OURS)


@pytest.mark.parametrize(
    ("component", "start", "absent"),
    [
        (components.train_digits, "training/user_model.py", set()),
        (components.finetune, "llm/causal.py", set()),
        (components.finetune_classifier, "llm/classifier.py", NOT_CALLED),
    ],
    ids=["train", "finetune", "classifier"],
)
def test_it_has_all_that_it_imports_and_nothing_else(component, start, absent):
    files = carried(component)
    # The trackers' program is started by its path, and imports its clients by their short name.
    needed = [start, "training/trackers/tracker_process.py", "training/trackers/clients.py"]
    for name in needed:
        needed += set(imported(name, files[name])) - absent - set(needed)
    markers = {str(folder / "__init__.py") for name in needed for folder in Path(name).parents}
    assert files.keys() == {*needed, *markers}
