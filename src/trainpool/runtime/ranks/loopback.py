"""Keep torch's TCPStore on loopback: it listens on every interface, whatever host it is given.

A site hook in the ranks' Python, where the whole group is on one machine.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from typing import Any

_ARGUMENTS = (
    *("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers"),
    *("multi_tenant", "master_listen_fd", "use_libuv"),
)


class _Watcher:
    """It finds no module, but is asked at each import, and so learns when torch has loaded."""

    def __init__(self) -> None:
        self._is_done = False

    def find_spec(self, *_: object) -> None:
        store = getattr(sys.modules.get("torch._C._distributed_c10d"), "TCPStore", None)
        if store and not self._is_done:
            self._is_done = True
            store.__init__ = _on_loopback(store.__init__)


def _on_loopback(make: Any) -> Any:
    def __init__(self: Any, *positional: Any, **named: Any) -> None:
        given = dict(zip(_ARGUMENTS, positional), **named)
        is_ours = given.get("is_master") and given.get("master_listen_fd") is None
        server = _bound(given.get("host_name"), given.get("port")) if is_ours else None
        if server is None:
            make(self, *positional, **named)
            return
        given.update(port=server.getsockname()[1], master_listen_fd=server.detach())
        # In older versions libuv cannot take over a socket, and to try prints an error.
        if sys.modules["torch"].__version__.startswith(("2.4.", "2.5.", "2.6.")):
            given["use_libuv"] = False
        try:
            make(self, **given)
        except NotImplementedError:
            make(self, **{**given, "use_libuv": False})

    return __init__


def _bound(host: object, port: Any) -> Any:
    import socket

    if host not in ("localhost", "127.0.0.1"):
        return None
    try:
        return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    except (OSError, TypeError, OverflowError):
        # torch shares a server that this process has there already, or says what is wrong.
        return None


def start() -> None:
    sys.meta_path.insert(0, _Watcher())
