"""What a pipeline's file does to other modules, which the replicas import afresh."""

import ast
import builtins
import inspect
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from trainpool.components.definitions import DEFINITIONS, Program, Scope, Text
from trainpool.components.user_modules import PIPELINE_LIBRARIES, UserModules
from trainpool.errors import InputError

# How each is read, its default, and how it is set.
_TORCH_SETTINGS = {
    "get_default_dtype()": ("torch.float32", "set_default_dtype({})"),
    "get_float32_matmul_precision()": ("'highest'", "set_float32_matmul_precision({})"),
    "get_deterministic_debug_mode()": ("0", "set_deterministic_debug_mode({})"),
    "is_anomaly_enabled()": ("False", "autograd.set_detect_anomaly({})"),
    "backends.cudnn.benchmark": ("False", "backends.cudnn.benchmark = {}"),
    "backends.cudnn.deterministic": ("False", "backends.cudnn.deterministic = {}"),
    "backends.cudnn.allow_tf32": ("True", "backends.cudnn.allow_tf32 = {}"),
}
_COPIED = {
    *("set_default_dtype", "set_float32_matmul_precision", "set_detect_anomaly"),
    *("use_deterministic_algorithms", "set_deterministic_debug_mode"),
    *("benchmark", "deterministic", "allow_tf32"),
}
# The input `seed` decides what the ranks draw, and the others concern only this machine.
_HARMLESS = {
    *("manual_seed", "manual_seed_all", "seed", "set_seed", "seed_everything"),
    *("save", "savez", "savetxt", "save_file", "set_num_threads", "set_printoptions"),
}
_IMMUTABLE = (type(None), int, float, str, bytes, tuple, frozenset)


def torch_settings() -> list[str]:
    """The lines that make a rank's torch as this process's is."""
    lines, torch = [], sys.modules.get("torch")
    for read, (default, write) in _TORCH_SETTINGS.items() if torch else ():
        try:
            now = repr(eval(read, vars(torch)))
        except RuntimeError as error:
            raise InputError(
                f"torch.{read} cannot be read, to copy it: {error} "
                "Choose the precision inside your `model` function."
            ) from None
        if now != default:
            lines.append(f"import torch as _torch\n_torch.{write.format(now)}")
    return [line.replace("(torch.", "(_torch.") for line in lines]


class Changes:
    """Refuses a statement that may change a module which the functions import."""

    def __init__(self, imported: Collection[str], modules: UserModules, copied: str) -> None:
        self._tops = {name.partition(".")[0] for name in (*imported, "torch")}
        self._tops -= {*PIPELINE_LIBRARIES}
        self._modules = modules
        own = [sys.modules[n] for n in imported if n in sys.modules and modules.is_users(n)]
        self._homes = {
            id(value): module.__name__
            for module in own
            for value in vars(module).values()
            if not (callable(value) or inspect.ismodule(value) or isinstance(value, _IMMUTABLE))
        }
        self._own = [Program(vars(module)) for module in own if _has_source(module)]
        self._code = "".join([copied, *(text.text for each in self._own for text in each.texts)])

    def refuse_changed_constants(self) -> None:
        """However that came about."""
        for program in self._own:
            for name, written in program.constants():
                if repr(now := program.scope.get(name, written)) != repr(written):
                    raise InputError(
                        f"{program.scope['__name__']}.{name} is {now!r:.80} here, and would be "
                        f"{written!r:.80} on the replicas, which import that module afresh. Change "
                        "it inside one of your functions, or pass the value in `options`. If you "
                        "have edited its file, restart Python."
                    )

    def refuse(self, program: Program, copied: Collection[ast.AST]) -> None:
        for text in program.texts:
            self._refuse(program.scope, text, copied)

    def _refuse(self, scope: Scope, text: Text, skipped: Collection[ast.AST]) -> None:
        for node, is_inner in _statements(text.tree, scope, {*skipped, text.shown}):
            for target in _targets(node):
                if module := self._changed(node, target, scope, is_inner):
                    kept = "keep its result, as in `_ = ...`"
                    raise InputError(
                        f"{text.name}:{node.lineno}: `{ast.unparse(node)[:80]}` may change "
                        f"{module}, which the replicas import afresh. If training needs it, move "
                        "it into one of your functions, or pass the value in `options`. If not, "
                        f"{kept if isinstance(node, ast.Expr) else 'remove it'}."
                        + (" Then restart the kernel." if "_ih" in scope else "")
                    )

    def _changed(self, node: ast.stmt, target: ast.AST, scope: Scope, is_inner: bool) -> str:
        value = scope.get(_root(target))
        is_argument = isinstance(node, ast.Expr) and target not in _subjects(node)
        if inspect.ismodule(value):
            home = value.__name__
        elif inspect.isclass(value) or inspect.isroutine(value):
            home = getattr(value, "__module__", "") or ""
        else:
            home = self._homes.get(id(value), "")
        top, last = home.partition(".")[0], ast.unparse(target).rpartition(".")[2]
        if top not in self._tops or home == scope.get("__name__"):
            return ""
        if is_argument:
            # Only what is the user's and can be changed.
            given = getattr(value, last, None) if isinstance(target, ast.Attribute) else value
            return self._homes.get(id(given), "")
        if self._modules.is_users(home):
            return home
        if top in sys.stdlib_module_names:
            key = re.search(r"environ\b\D*?'(\w+)'", ast.unparse(node))
            is_read = key and re.search(f"['\"]{key[1]}['\"]", self._code)
            return "os.environ" if is_read and not is_inner else ""
        is_harmless = isinstance(node, ast.Expr) and (is_inner or last in _HARMLESS)
        return "" if is_harmless or (top == "torch" and last in _COPIED) else top


def _has_source(module: Any) -> bool:
    return str(getattr(module, "__file__", "")).endswith(".py")


def _statements(
    tree: ast.AST, scope: Scope, skipped: Collection[Any], is_inner: bool = False
) -> Iterator[tuple[ast.stmt, bool]]:
    """Each with whether it is inside a definition. A KFP component's body never runs here."""
    is_not_run = (
        isinstance(tree, ast.If)
        and scope.get("__name__") != "__main__"
        and ast.unparse(tree.test) == "__name__ == '__main__'"
    )
    for node in vars(tree)["orelse"] if is_not_run else ast.iter_child_nodes(tree):
        is_definition = isinstance(node, DEFINITIONS)
        is_component = is_definition and hasattr(scope.get(vars(node)["name"]), "python_func")
        if node not in skipped and not is_component:
            if isinstance(node, ast.stmt):
                yield node, is_inner
            yield from _statements(node, scope, skipped, is_inner or is_definition)


def _subjects(node: ast.Expr) -> list[ast.AST]:
    call = node.value
    assert isinstance(call, ast.Call)
    return [*call.args[:1]] if _root(call.func) in ("setattr", "delattr") else [call.func]


def _targets(node: ast.stmt) -> list[ast.AST]:
    """What is assigned into, and what a call whose result is not kept has at hand."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        given = [*node.value.args, *(keyword.value for keyword in node.value.keywords)]
        return _subjects(node) + ([] if _root(node.value.func) in vars(builtins) else [*given])
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete):
        return []
    parts = (each for each in ast.walk(node) if isinstance(each, ast.Attribute | ast.Subscript))
    return [each for each in parts if not isinstance(each.ctx, ast.Load)]


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Call) and _root(node.func) == "vars" and node.args:
            return _root(node.args[0])
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
