"""Read and write HOST:PORT."""

from __future__ import annotations

import re

from trainpool.errors import InputError


def split_address(address: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([\w.-]*))(?::(\d{1,5}))?", address, re.ASCII)
    if not found or not 0 < int(found[3] or 1) < 65536:
        raise InputError(f"primary: expected HOST or HOST:PORT, not {address!r}.")
    return found[1] or found[2], int(found[3]) if found[3] else None


def join_address(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
