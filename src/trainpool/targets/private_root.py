"""Start Python with mounts that only it and its children see.

Run as a script: private_root.py MOUNTS EMPTY_FOLDER PYTHON_ARGUMENTS. MOUNTS is a JSON object with
the folder to put at each path, or null to make that path read-only. It needs no privileges, only
Linux's namespaces. Nothing can be added to the real root, so a copy is made of bind mounts.
"""

import ctypes
import json
import os
import sys

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_REMOUNT, _BIND, _RECURSIVE, _UNBINDABLE, _SLAVE = 0x20, 0x1000, 0x4000, 0x20000, 0x80000


def main(listed: str, root: str, *arguments: str) -> None:
    libc, cwd, mounts = ctypes.CDLL(None, use_errno=True), os.getcwd(), json.loads(listed)

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: str, target: str, flags: int, kind: bytes | None = None) -> None:
        paths = map(os.fsencode, (source, target))
        check(libc.mount(*paths, kind, ctypes.c_ulong(flags), None))

    if libc.unshare(_NEW_MOUNTS):
        user, group = os.getuid(), os.getgid()
        check(libc.unshare(_NEW_MOUNTS | _NEW_USERS))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    mount("none", "/", _RECURSIVE | _SLAVE)
    for path in (path for path, source in mounts.items() if source is None):
        # Without privileges, these must stay as they are.
        kept = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        mount("none", path, _REMOUNT | _BIND | os.ST_RDONLY | kept)
    mount("none", root, 0, b"tmpfs")
    # Or the copy would hold itself, and with that a second way to every file.
    mount("none", root, _UNBINDABLE)
    sources = {f"/{name}": f"/{name}" for name in os.listdir("/")}
    sources.update({path: source for path, source in mounts.items() if source})
    for path, source in sorted(sources.items()):
        target = root + path
        if source == path and os.path.islink(source):
            if not os.path.lexists(target):
                os.symlink(os.readlink(source), target)
            continue
        os.makedirs(target, exist_ok=True) if os.path.isdir(source) else open(target, "a").close()
        mount(source, target, _BIND | _RECURSIVE)
    os.chroot(root)
    os.chdir(cwd)
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
