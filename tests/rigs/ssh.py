"""Real OpenSSH servers, each on a host with a network and a file system of its own.

The machine that the user sits at has a link to each host, and the hosts have no route to it
other than that. No name resolves, and the hosts have Python and torch but no trainpool.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.rigs.network import Network
from tests.rigs.processes import BIN, OWNER, Started, kill, require

_OWN = Path(sys.prefix, "openssh", "bin", "sshd")
SSHD = str(_OWN) if _OWN.exists() else "/usr/sbin/sshd"


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        require(os.path.exists(SSHD), "an ssh server: install micromamba, and run `make servers`")
        self._folder, self.hosts = folder, []
        self.config = folder / "ssh_config"

    def start(self, count):
        self._folder.mkdir()
        for name in ("host", "user"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._folder / name]
            subprocess.run(keygen, check=True)
        self.network = self.enter_context(Network())
        self.desk = self.network.add_host()
        self.config.write_text(
            f"IdentityFile {self._folder}/user\nUserKnownHostsFile {self._folder}/known_hosts\n"
        )
        for _ in range(count):
            self.add_host()
        Path("hosts.txt").write_text("".join(f"{host.address}\n" for host in self.hosts))
        return self

    def add_host(self, known=True, port=22, site_packages=True):
        host = self.network.add_host(private_files=True)
        keys = {
            name: (self._folder / name).read_text() for name in ("host", "host.pub", "user.pub")
        }
        host.path("/run/sshd").mkdir()
        # The server needs an account of its own, which only the system's package makes.
        accounts = Path("/etc/passwd").read_text() + "sshd:x:99:99::/run/sshd:/bin/false\n"
        host.path("/run/passwd").write_text(accounts)
        host.run("mount", "--bind", "/run/passwd", "/etc/passwd")
        host.path("/run/key").write_text(keys["host"])
        host.path("/run/key").chmod(0o600)
        host.path("/run/allowed").write_text(keys["user.pub"])
        # Login scripts that print are common.
        host.path("/root/.bashrc").write_text("echo 'Welcome'; printf 'no newline'\n")
        python = sys.prefix if site_packages else sys.base_prefix
        options = {
            "HostKey": "/run/key",
            "AuthorizedKeysFile": "/run/allowed",
            "StrictModes": "no",
            "Port": port,
            "SetEnv": f"PATH={python}/bin:/usr/bin:/bin {OWNER}={os.environ[OWNER]}",
        }
        if _OWN.exists():
            # It looks for these where it was installed, and the environment may be a copy.
            options["SshdSessionPath"] = _OWN.parents[1] / "libexec/sshd-session"
            options["SshdAuthPath"] = _OWN.parents[1] / "libexec/sshd-auth"
        command = [SSHD, "-D", "-e", "-f", "/dev/null", *(f"-o{k}={v}" for k, v in options.items())]
        server = Started(host.wrap(command), {OWNER: "the ssh rig"})
        self.callback(_end, server)
        server.says("Server listening")
        name = host.address if port == 22 else f"[{host.address}]:{port}"
        with (self._folder / "known_hosts").open("a") as file:
            file.write(f"{name} {keys['host.pub']}" * known)
        self.hosts.append(host)
        return host

    def trainpool(self, *arguments, env=None):
        return Started(self.desk.wrap([BIN / "trainpool", *arguments]), env)

    def launch(self, *arguments, env=None):
        common = ["launch", "--hostfile", "hosts.txt", "--ssh-config", self.config]
        return self.trainpool(*common, *arguments, env=env)

    def left_on(self, host):
        tmp = host.path("/tmp")
        return sorted(
            str(p.relative_to(tmp))
            for top in tmp.glob("trainpool*")
            for p in [top, *top.rglob("*")]
        )


def _end(server):
    """Its sessions too: one whose link was cut does not notice."""
    if server.process.poll() is None:
        for process in [*psutil.Process(server.pid).children(), psutil.Process(server.pid)]:
            kill(process)
    server.process.wait()
