"""Turn the links in a task's outputs into the files that they lead to, which may not last."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator

from ..errors import Problem
from ..system.folders import below, is_under


def links_in(roots: Iterable[str]) -> Iterator[str]:
    for root in roots:
        inside = (f"{at}/{n}" for at, folders, files in os.walk(root) for n in folders + files)
        yield from filter(os.path.islink, [root] if os.path.islink(root) else list(inside))


def refuse_dead(link: str) -> None:
    if not os.path.exists(link):
        raise Problem(
            f"its output {link} is a link to {os.readlink(link)}, which does not exist. Save the "
            "file itself there, or remove the link."
        )


def replace_links(roots: Iterable[str], into: str = "/") -> None:
    """Those that lead `into` a folder."""
    for link in links_in(roots):
        target = os.path.realpath(link)
        if is_under(target, [os.path.realpath(into)]):
            refuse_dead(link)
            draft = f"{link}.{os.urandom(4).hex()}"
            for _, name, source in list(below([target])):
                path = os.path.join(draft, name).rstrip("/")
                os.makedirs(path) if os.path.isdir(source) else shutil.copy(source, path)
            os.remove(link)
            os.rename(draft, link)
