"""What `training_component` sends, tried in a Python that has nothing else of the user's."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest

import trainpool
from tests.rigs.processes import Started
from tests.rigs.project import noise, write_files
from trainpool.ir import files
from trainpool.packaging.component import without_archives
from trainpool.runtime.step.project import Project

END = """
def rows(path): pass
def loss(model, batch): pass
from kfp import dsl
from trainpool.components import training_component
train = training_component(model=model, dataset=rows, loss=loss, **globals().get("OPTIONS", {}))
@dsl.pipeline
def pipeline():
    train(dataset=dsl.importer("unused", dsl.Dataset).output)
"""
CALL = "from user_functions import FUNCTIONS; print(FUNCTIONS['model']())"


@pytest.fixture(autouse=True)
def own_modules(workplace):
    yield
    for name, module in list(sys.modules.items()):
        if str(workplace) in str(getattr(module, "__spec__", "")):
            del sys.modules[name]


def on_a_replica(compiled="x.yaml"):
    """What `model()` gives there, and the user's files that went along."""
    (task,) = [t for t in files.parse(Path(compiled).read_text(), "").tasks if t.container]
    unpacked = Project("replica", without_archives(task.command, "")[1], {})
    code = f"import sys; sys.path[:0] = {unpacked.import_path}; {CALL}"
    done = Started([sys.executable, "-I", "-S", "-B", "-c", code], cwd=unpacked.folder or "replica")
    modules = Path("replica/unpacked/modules")
    sent = sorted(str(path.relative_to(modules)) for path in modules.rglob("*") if path.is_file())
    return done.ends_with(0).stdout.strip(), sent


def sent(code, others={}):
    write_files("own", {"p.py": code + END, **others})
    trainpool.compile("own/p.py", {}, "x.yaml")
    os.rename("own", "gone")
    return on_a_replica()


@pytest.mark.parametrize(
    "code",
    [
        "import xml.etree.ElementTree, xml.dom.minidom\ndef model(): return xml.etree.ElementTree.fromstring('<a>7</a>').text * bool(xml.dom.minidom)",
        "import functools\n@functools.cache\ndef width(): return 7\ndef model(): return width()",
        "from functools import lru_cache\n@lru_cache(maxsize=2)\ndef model(): return 7",
        "def twice(f):\n    def wrapper(): return 2 * f() + 1\n    return wrapper\n@twice\ndef three(): return 3\ndef model(): return three()",
        "import dataclasses, enum\nclass Kind(enum.Enum):\n    A = 3\n@dataclasses.dataclass\nclass Settings:\n    width: int = 1\nS = Settings()\nS.width = 4\ndef model(): return S.width + Kind.A.value",
        "import collections, functools, logging, re\nlog = logging.getLogger(__name__)\nPair = collections.namedtuple('Pair', 'a b')\nadd = functools.partial(sum, start=4)\nD = re.compile('.')\nhalf = lambda x: x // 2\ndef model(): return log.debug('') or add(Pair(half(4), len(D.findall('a'))))",
        "KINDS = {}\ndef register(c):\n    KINDS[c.__name__] = c\n    return c\n@register\nclass A:\n    n = 7\ndef model(): return KINDS['A'].n",
        "import os\nWIDTH = len(os.listdir('own')) + 6\nNAMES = {'b', 'a'}\nLIMIT = float('inf')\ndef model(): return min(WIDTH, LIMIT) * len(NAMES) // 2",
        "try:\n    import absent as codec\nexcept ImportError:\n    import json as codec\nfrom os.path import basename as last\ndef model(): return codec.loads(last('a/7'))",
        "def make(n):\n    def model(): return n\n    return model\nmodel = make(7)",
        "import decimal\nKINDS = []\ndef register(c):\n    KINDS.append(c)\n    return c\n@register\nclass A: pass\ndef more(): register(decimal.Decimal)\nmore()\ndef model(): return A and len(KINDS) + 5",
        "class A:\n    n = 1\nA.n = 7\ndef model(): return A.n",
        "from decimal import Decimal\nX = Decimal(3)\nX += 4\ndef model(): return X",
        "class S:\n    n = 1\ns = S()\nsetattr(s, 'n', 3)\nvars(s).update(m=2)\ndef widen(c): c.n += 2\nalias = s\n_ = widen(alias)\ndef model(): return s.n + alias.m * (alias is s)",
        "import argparse\nargs = argparse.Namespace(n=1)\nif __name__ != '__main__':\n    for args.n in range(8): pass\ndef model(): return args.n",
        "import dataclasses\nN = 2\n@dataclasses.dataclass\nclass S:\n    n: int = N\n    more: list = dataclasses.field(default_factory=list)\n    class In:\n        N = N\ndef two(n=N, *, m=N): return min(n, m)\nN = 1\ndef model(): return S().n + S.In.N + two() + N + len(S().more)",
        "class Registry:\n    def __init__(self): self.kinds, self.names = {}, []\n    def add(self, c):\n        assert c.__name__ not in self.kinds\n        self.kinds[c.__name__] = c\n        self.names.append(c.__name__)\n        return c\nR = Registry()\n@R.add\nclass A: n = 5\n@R.add\nclass B(A): pass\ndef model(): return R.kinds['B'].n + len(R.names)",
        "class A:\n    def n(self): return 1\ndef seven(self): return 7\nA.n = seven\ndef model(): return A().n()",
        "import pathlib, typing\nT = typing.TypeVar('T')\nclass Box(typing.Generic[T]):\n    at = pathlib.Path('a/7')\n    @property\n    def n(self): return self.at.name\ndef model(): return Box().n",
        "def make():\n    class A:\n        def n(self): return len('''a\n    b''') * n\n    n = 1\n    return A()\na = make()\ndef model(): return a.n()",
        "import os, sys\nsys.path.append('absent')\nos.makedirs('data')\ndef model(): return os.path.basename('a/7')",
    ],
    ids=[
        "dotted import",
        "cache",
        "cached role",
        "own decorator",
        "instances",
        "made values",
        "registry",
        "constants",
        "other imports",
        "closure",
        "registered class",
        "changed class",
        "changed value",
        "changed by calls",
        "changed in a loop",
        "defaults of an earlier value",
        "registry object",
        "replaced method",
        "generic class",
        "local class",
        "calls that concern this machine",
    ],
)
def test_code_in_the_pipelines_own_file(code):
    assert sent(code) == ("7", [])


PACKAGE = {
    "lib/__init__.py": "",
    "lib/deep/__init__.py": "",
    "lib/deep/net.py": "import pathlib, helper\nfrom ..base import Base\nclass Net(Base):\n    n = int(pathlib.Path(__file__).with_name('n.txt').read_text()) + helper.n\ndef model(): return Net.n",
    "lib/deep/n.txt": "4",
    "lib/base.py": "class Base: pass",
    "lib/.env": "A=1",
    "helper.py": "n = 3",
    "unused.py": "",
}


@pytest.mark.parametrize(
    "code",
    [
        "from lib.deep.net import Net\ndef model(): return Net.n",
        "from lib.deep.net import model",
        "import lib.deep.net\ndef model(): return lib.deep.net.Net.n",
        "from lib.deep.net import *\nclass Own(Net): pass\ndef model(): return Own.n",
        "def model():\n    from lib.deep import net\n    return net.Net.n",
    ],
    ids=["a class", "the function", "a module", "a star", "inside the function"],
)
def test_the_users_modules_go_whole(code):
    assert sent(code, PACKAGE) == ("7", sorted(PACKAGE.keys() - {"lib/.env", "unused.py"}))


def test_what_source_has_is_not_sent_twice():
    layout = {f"src/{name}": text for name, text in PACKAGE.items()} | {"beside.py": "n = 0"}
    code = (
        "import sys; sys.path.append('own/src')\nOPTIONS = {'source': 'own', 'exclude': ['p.py']}\n"
    )
    code += "from lib.deep.net import Net\ndef model(): return Net.n + len(open('beside.py').read()) - 5"
    assert sent(code, layout) == ("7", [])


def test_another_pipelines_file_is_cut_too():
    other = "from trainpool import components\nN = 7\nclass Net:\n    def n(self): return N"
    assert sent("from other import Net\ndef model(): return Net().n()", {"other.py": other}) == (
        "7",
        [],
    )


LIB = "class Own: pass\nown = Own()\nm = 1\ndef set_up():\n    global m\n    m = 2\nset_up()\nn = 7\ntwice = 2 * n\nsizes = {}\ndef widen(to=7):\n    global n\n    n = to\ndef model(): return n"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import other\ndef model(): return other.n", "other.py:1: .* imports trainpool"),
        (
            "import threading\nX = [threading.Lock()]\ndef model(): return X",
            "X is a list, which cannot be copied: .* Create it inside the function",
        ),
        (
            "import functools\ndef n(): pass\nn = functools.cache(n)\ndef model(): return n()",
            "n cannot be copied",
        ),
        (
            "import functools\n@functools.singledispatch\ndef n(x): pass\n@n.register(int)\ndef _(x): pass\ndef model(): return n(1)",
            "n cannot be copied",
        ),
        ("from lib import model, widen\n_ = widen(9)", "lib.n is 9 here, and would be 7"),
        (
            "import yaml\ndef patch(): yaml.a = 1\ndef model(): return yaml",
            "`yaml.a = 1` may change yaml",
        ),
        (
            "def times(n): return lambda f: f\nN = 1\n@times(N)\ndef model(): pass\nN = 2",
            "p.py:4: model was made from N",
        ),
        *(
            (f"import lib\nfrom lib import model, sizes\n{change}", "p.py:.* may change lib, which")
            for change in (
                "lib.n = 2",
                "setattr(lib, 'n', 2)",
                "lib.widen()",
                "sizes['n'] = 2",
                "same = lib.sizes\nsame.update(n=2)",
                "def widen(given): given['n'] = 2\nwiden(lib.sizes)",
                "def main():\n    lib.n += 1",
            )
        ),
        ("import yaml\nyaml.safe_load('')\ndef model(): return yaml", "may change yaml"),
        (
            "import os\nos.environ['PATH'] += ''\ndef model(): return os.getenv('PATH')",
            "may change os.environ",
        ),
        (
            "OPTIONS = {'include': 'data/'}\ndef model(): pass",
            "include: data/ is in none of the packages",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_once(code, message):
    with pytest.raises(trainpool.InputError, match=message):
        sent(code, {"other.py": "import trainpool\nn = 1", "lib.py": LIB})


def test_what_changes_no_module_is_not_refused():
    code = "import lib\nfrom lib import model\n_ = lib.widen()\nprint(lib.sizes)\n"
    code += "if __name__ == '__main__':\n    lib.n = 1"
    assert sent(code, {"lib.py": LIB}) == ("7", ["lib.py"])


def test_a_value_is_taken_when_the_component_is_used():
    write_files(
        "own", {"p.py": "N = 1\ndef model(): return N" + END.replace("@dsl", "N = 7\n@dsl")}
    )
    trainpool.compile("own/p.py", {}, "x.yaml")
    assert on_a_replica() == ("7", [])


def test_a_value_that_changes_after_the_pipeline_is_defined_is_renewed():
    write_files("own", {"p.py": "N = 1\ndef model(): return N" + END + "N = 7"})
    trainpool.compile("own/p.py", {}, "x.yaml")
    assert on_a_replica() == ("7", [])


def test_components_that_would_become_one_are_refused():
    first = (
        "N = 1\nother = training_component(model=model, dataset=rows, loss=loss)\nN = 2\ntrain ="
    )
    rest = (
        END.replace("train =", first) + "    other(dataset=dsl.importer('a', dsl.Dataset).output)"
    )
    write_files("own", {"p.py": "def model(): return N" + rest})
    with pytest.raises(trainpool.InputError, match="both would train with its last one"):
        trainpool.compile("own/p.py", {}, "x.yaml")


def test_tensors_modules_and_torchs_settings_arrive_and_compile_to_the_same_bytes():
    import torch

    code = "import numpy, torch\ntorch.manual_seed(1)\ntorch.set_default_dtype(torch.float64)\n"
    code += "MEAN = torch.randn(2, 3).T.bfloat16()\nNET = torch.nn.Linear(3, 1)\nMEAN[0] += 1\n"
    code += "MORE = numpy.arange(3), torch.ones(0, 2), frozenset('abc'), torch.tensor(True)\n"
    write_files(
        "own",
        {
            "p.py": code
            + "class F(torch.autograd.Function): pass\ndef model(): return MEAN, NET, MORE, F"
            + END
        },
    )
    try:
        for name in ("x.yaml", "again.yaml"):
            trainpool.compile("own/p.py", {}, name)
        here = sys.modules["_pipeline_p"].model()
        torch.set_default_dtype(torch.float32)
        (task,) = [t for t in files.parse(Path("x.yaml").read_text(), "").tasks if t.container]
        Project("replica", without_archives(task.command, "")[1], {})
        copy = runpy.run_path(str(next(Path("replica").rglob("user_functions.py"))))
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert Path("x.yaml").read_text() == Path("again.yaml").read_text()
    torch.testing.assert_close((copy["MEAN"], copy["NET"].weight), (here[0], here[1].weight))
    assert copy["NET"].weight.requires_grad and repr(copy["MORE"][::3]) == repr(here[2][::3])
    assert copy["MORE"][1].shape == (0, 2) and copy["MORE"][2] == {*"abc"}


@pytest.mark.slow
def test_a_notebook():
    cells = [
        "import dataclasses, functools, xml.etree.ElementTree\nfrom helper import n",
        "class Net:\n    def size(self): return 100",
        "%env MODE=fast\n@dataclasses.dataclass\nclass Settings:\n    width: int = 1",
        "settings = Settings(2)\n@functools.cache\ndef two(): return int(xml.etree.ElementTree.fromstring('<a>2</a>').text)",
        "class Net:\n    def size(self): return settings.width + two() + n",
        "def model(): return Net().size()",
        END + "import trainpool\ntrainpool.compile(pipeline, {}, 'x.yaml')",
    ]
    write_files(".", {"helper.py": "n = 3", "cells.json": json.dumps(cells)})
    code = "import IPython, json\nshell = IPython.InteractiveShell.instance()\n"
    code += "for cell in json.load(open('cells.json')): shell.run_cell(cell, True).raise_error()"
    Started([sys.executable, "-c", code], {"IPYTHONDIR": "ipython"}).ends_with(0)
    assert on_a_replica() == ("7", [])


@pytest.mark.slow
def test_a_large_package_trains_in_a_rehearsal():
    net = (
        "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self): super().__init__(1, 1)"
    )
    code = "import torch\nfrom big.net import Net\ndef model(): return Net()"
    real = END.replace("path): pass", "path): return torch.ones(4, 1)")
    real = real.replace("batch): pass", "batch): return model(batch).square().mean()")
    package = {"big/__init__.py": "", "big/net.py": net, "big/table": noise(200_000)}
    write_files("own", {"p.py": code + real, **package})
    block = {"tasks": {"train": {}}, "launcher": "direct", "replicas": 2}
    settings = {"target": "kubeflow", "store": "s3://b/c", "distributed_training": block}
    trainpool.compile("own/p.py", settings, "x.yaml")
    os.rename("own", "gone")
    assert trainpool.run("x.yaml", {}).tasks["train"].outputs["model"].metadata["world_size"] == 2
