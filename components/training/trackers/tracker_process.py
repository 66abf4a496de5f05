"""The program that passes a training's points on to one tracker. `reporting.py` starts it.

It runs as a script, so that it does not import torch.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_EVERY_S, _RETRY_S = 5, 30
_SECRET_NAME = r"(?i)(token|secret|passw|passphrase|credential|auth|key(_?id)?\b)"
# A URL's password or signature, and keys that are known by their look.
_SECRET = r"(?<=://)[^/\s]+(?=@)|(?<=\?)\S+=\S+|\b(hf_|gh\w+_|sk-|AKIA|AIza|ya29\.)[\w.-]{20,}"


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The settings under dotted names, with what may be a secret hidden."""
    if isinstance(value, list) and any(isinstance(item, (dict, list)) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}" if name else key)
        return
    if not isinstance(value, (int, float)):
        hidden = re.search(_SECRET_NAME, name.replace("tokenizer", ""))
        value = "(hidden)" if hidden else re.sub(_SECRET, "(hidden)", str(value))[:500]
    yield _plain(name), value


def _plain(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `acc@5`."""
    return re.sub(r"[^\w./ -]", "_", name)


def _read(path: str, parent: int, run: Any, points: list[Any], ended: threading.Event) -> None:
    with open(path) as file:
        text = ""
        while "status" not in run:
            if os.getppid() != parent:
                run["status"] = "KILLED"
                # Nobody is left to end a tracker that hangs.
                signal.alarm(3)
            *lines, text = (text + file.read()).split("\n")
            for line in map(json.loads, lines):
                if (step := line.pop("step", None)) is None:
                    run.update(line)
                else:
                    points += [(_plain(name), value, step) for name, value in line.items()]
            time.sleep(0.1)
    ended.set()


def main(name: str, scratch: str, package: str, parent: str) -> None:
    # It is the rank that stops, and its last points must still go out.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    # The rank hears `say`, and nothing of what a library prints.
    out = os.fdopen(os.dup(1), "w", errors="replace")
    os.dup2(2, 1)

    def say(text: str, problem: bool = False) -> None:
        short = re.sub(_SECRET, "(hidden)", " ".join(text.split()))[:600].rstrip(".")
        # The rank may be gone.
        with contextlib.suppress(OSError):
            print(f"!{short}" if problem else short, file=out, flush=True)

    run: Any = {"scratch": scratch}
    points: list[Any] = []
    ended = threading.Event()
    given = f"{scratch}/points", int(parent), run, points, ended
    threading.Thread(target=_read, args=given, daemon=True).start()
    if package:
        if name == "mlflow" and "MLFLOW_TRACKING_AUTH" in os.environ:
            package += "[kubernetes]"
        say(f"installing {package}")
        # In a folder of its own, so that nothing changes under the running training.
        sys.path.insert(0, f"{scratch}/{name}")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--target", sys.path[0], package]
        if subprocess.run(pip).returncode:
            return say(f"pip cannot install {package}. Add it to the image", True)
    while "run" not in run:
        if ended.wait(0.1) and "run" not in run:
            return
    run["settings"] = dict(_flat(run["settings"]))
    tracker: Any = None
    while True:
        is_last, pause_s = ended.is_set(), _EVERY_S
        try:
            if not tracker:
                tracker = getattr(importlib.import_module("clients"), f"to_{name}")(run)
                where, last = next(tracker)
                say(where)
            count = len(points)
            if new := [point for point in points[:count] if point[2] > last.get(point[0], -1)]:
                tracker.send(new)
            del points[:count]
            if is_last:
                tracker.send(run["status"])
        except Exception as error:  # The points are kept, and go out if it comes back.
            say(str(error) or repr(error), True)
            tracker, pause_s = None, _RETRY_S
        if is_last:
            return
        ended.wait(pause_s)


if __name__ == "__main__":
    main(*sys.argv[1:])
