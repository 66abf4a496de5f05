"""Read addresses, and a hosts file with `[user@]host[:port] [slots=N]` on each line."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainpool.config.limits import MAX_REPLICAS
from trainpool.config.text import read_text
from trainpool.errors import InputError, did_you_mean

# Neither part may start with a dash, or hold what a ProxyCommand's shell would act on.
_HOST = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@-]*)@)?"
    r"(?:(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[0-9a-fA-F:.]+)\])(?::(?P<port>\d{1,5}))?"
    r"|(?P<bare>[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*))",
    re.ASCII,
)
_FORM = "Write [user@]host[:port] [slots=N], one host a line."
_MAX_BYTES = 4 << 20
_MAX_LINE = 1000


@dataclass(frozen=True)
class Host:
    name: str
    user: str | None
    port: int | None
    slots: int | None
    # The file and line that name it.
    place: str

    @property
    def label(self) -> str:
        return join_address(self.name, self.port)


def read_hosts(path: Path) -> list[Host]:
    hosts = parse_hosts(read_text(path, _MAX_BYTES), str(path))
    if not hosts:
        raise InputError(f"{path}: it lists no host. {_FORM}")
    return hosts


def parse_hosts(text: str, origin: str) -> list[Host]:
    hosts: dict[tuple[str | None, str], Host] = {}
    for number, line in enumerate(text.splitlines(), 1):
        place, written = f"{origin}:{number}", " ".join(line.partition("#")[0].split())
        if len(written) > _MAX_LINE:
            raise InputError(f"{place}: longer than {_MAX_LINE:,} characters. {_FORM}")
        if written:
            host = _parse(re.sub(" ?= ?", "=", written).split(), place)
            other = hosts.setdefault((host.user, host.label.lower()), host)
            if other is not host:
                raise InputError(
                    f"{place}: {host.label} is already at {other.place}. List it once, "
                    "with slots=N for several processes."
                )
        if len(hosts) > MAX_REPLICAS:
            raise InputError(f"{place}: more than {MAX_REPLICAS:,} hosts. List fewer.")
    return list(hosts.values())


def _parse(words: list[str], place: str) -> Host:
    found = _HOST.fullmatch(words[0])
    if not found or not 0 < int(found["port"] or 22) < 65536:
        raise InputError(f"{place}: {words[0]!r} is not a host. {_FORM}")
    slots = None
    for word in words[1:]:
        key, _, value = word.partition("=")
        if key.lower() != "slots" or slots:
            hint = "" if slots else did_you_mean(key, ["slots"])
            raise InputError(f"{place}: {word!r} is not expected here.{hint} {_FORM}")
        if not re.fullmatch(r"0*[1-9][0-9]{0,2}", value):
            raise InputError(f"{place}: slots takes a number from 1 to 999, not {value!r}.")
        slots = int(value)
    name = found["name"] or found["ipv6"] or found["bare"]
    return Host(name, found["user"], int(found["port"]) if found["port"] else None, slots, place)


def take(hosts: list[Host], replicas: int, origin: object) -> list[Host]:
    if replicas > len(hosts):
        raise InputError(
            f"{origin}: {replicas} replicas need as many hosts, and it lists {len(hosts)}. "
            "Add hosts, or use fewer replicas with more processes on each."
        )
    return hosts[:replicas]


def check_slots(host: Host, nproc: int) -> int:
    if host.slots and nproc > host.slots:
        raise InputError(
            f"{host.place}: {host.label} has {host.slots} slots, and {nproc} processes are asked "
            "for. Ask for fewer, or raise slots."
        )
    return nproc


def split_address(address: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([\w.-]*))(?::(\d{1,5}))?", address, re.ASCII)
    if not found or not 0 < int(found[3] or 1) < 65536:
        raise InputError(f"primary: expected HOST or HOST:PORT, not {address!r}.")
    return found[1] or found[2], int(found[3]) if found[3] else None


def join_address(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
