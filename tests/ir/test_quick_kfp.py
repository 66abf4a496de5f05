"""kfp is imported without its client, and a pipeline's file cannot tell."""

import sys

from tests.rigs.processes import Started

CODE = """\
import os, sys
from trainpool.ir.quick_kfp import import_kfp

import_kfp()
import kfp
from kfp import compiler, dsl

assert dsl.pipeline and compiler.Compiler and kfp.components.load_component_from_text
assert "kfp.client" not in sys.modules and "_KFP_RUNTIME" not in os.environ
from kfp import Client

assert Client is kfp.client.Client and not hasattr(kfp, "nothing")
"""


def test_the_client_comes_only_when_it_is_asked_for():
    Started([sys.executable, "-c", CODE]).ends_with(0)
