"""Stands in for the scheduler, the kubelet and DNS.

Each pod is real processes with a file system, a process tree and an address of its own.
"""

import base64
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from datetime import datetime, timezone

import psutil

from tests.rigs.kubernetes import servers
from tests.rigs.kubernetes.control_plane import GATEWAY
from tests.rigs.kubernetes.controllers import CONTROLLERS, SUSPENSIONS, is_suspended, refuses_change
from tests.rigs.network import Network
from tests.rigs.processes import OWNER

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def _now():
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def _expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)


class _Missing(Exception):
    pass


class Life:
    """One start of a container."""

    def __init__(self, host, command, env):
        self.lines, self.ended = [], threading.Event()
        isolated = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *command]
        self.process = subprocess.Popen(
            host.wrap(isolated), env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as pipe:
            for line in pipe:
                self.lines.append((_now().encode(), line))
        code = self.process.wait()
        self.code = 128 - code if code < 0 else code
        self.ended.set()

    @property
    def first_process(self):
        return psutil.Process(self.process.pid).children()[0]

    @property
    def log(self):
        return b"".join(text for _, text in self.lines).decode()

    def signal(self, number):
        with contextlib.suppress(psutil.Error, IndexError):
            (self.process if number == signal.SIGKILL else self.first_process).send_signal(number)


class Pod:
    def __init__(self, described, host):
        self.described, self.host = described, host
        self.name, self.container = (
            described["metadata"]["name"],
            described["spec"]["containers"][0],
        )
        self.lives, self.status, self.kill_at = [], None, None


class Node(contextlib.ExitStack):
    def __init__(self, namespace, folder):
        super().__init__()
        self.namespace, self._folder, self._name = namespace, folder, namespace.name
        # By uid. They stay here after their deletion, for tests to look at.
        self.pods, self.jobs, self.as_created = {}, {}, {}
        self.other_controllers = []
        self.image_env = {"TRAINPOOL_SKIP_INSTALL": "1", "OMP_NUM_THREADS": "1"}
        # What a test may set: whether controllers run, faults of the API, a status that keeps a
        # pod from starting, and a call before a pod's first start.
        self.controlling = True
        self.fault = self.obstacle = lambda _: None
        self.before_start = lambda pod, command, env: None
        self._stopped, self._crash = threading.Event(), None

    def start(self):
        plane = self.namespace.plane
        self.network = self.enter_context(Network())
        self.gateway = self.network.add_host()
        inner, logs = self.gateway.call(socket.socket), socket.socket()
        inner.bind((GATEWAY, 443))
        logs.bind(("127.0.0.1", 0))
        self.callback(servers.serve(inner, plane, lambda r: servers.forward(r, plane, self.fault)))
        self.callback(servers.serve(logs, plane, lambda r: servers.answer_log(r, self._lives_of)))
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": logs.getsockname()[1]}},
        }
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": self._name}, "status": status})
        thread = threading.Thread(target=self._run)
        thread.start()
        self.callback(self._shut_down, thread)

    def check(self):
        assert not self._crash, self._crash

    def volume(self, claim):
        path = self._folder / "claims" / claim
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _shut_down(self, thread):
        self._stopped.set()
        thread.join()
        for life in (life for pod in self.pods.values() for life in pod.lives):
            life.signal(signal.SIGKILL)
            life.ended.wait()
        self.check()

    def _lives_of(self, name):
        return [pod for pod in list(self.pods.values()) if pod.name == name][-1].lives

    def _run(self):
        try:
            while not self._stopped.wait(0.15):
                for control in (self._control, *self.other_controllers):
                    control()
                for described in self.namespace.list("pods"):
                    self._sync(described)
                self._publish_names()
        except BaseException:
            self._crash = traceback.format_exc()

    def _control(self):
        for kind, make in CONTROLLERS.items() if self.controlling else ():
            for job in self.namespace.list(*kind):
                uid, suspended = job["metadata"]["uid"], is_suspended(job)
                created = self.as_created.setdefault(uid, job)
                if uid not in self.jobs and not suspended:
                    self.jobs[uid] = job
                    if not refuses_change(self.namespace, created, job):
                        make(self.namespace, job)
                changed = suspended != is_suspended(self.jobs.get(uid, job))
                if changed and SUSPENSIONS[kind](self.namespace, job):
                    self.jobs[uid] = job

    def _sync(self, described):
        metadata, call = described["metadata"], self.namespace.call
        path, pod = f"pods/{metadata['name']}", self.pods.get(metadata["uid"])
        deleted = "deletionTimestamp" in metadata
        if pod is None and not deleted:
            if status := self.obstacle(described):
                call("PATCH", f"{path}/status", {"status": status}, check=False)
                return
            binding = {"metadata": {"name": metadata["name"]}, "target": {"name": self._name}}
            call("POST", f"{path}/binding", binding, check=False)
            # A job's Secret can be deleted before its pod starts. A kubelet leaves that pod waiting.
            with contextlib.suppress(_Missing):
                pod = self._create(described)
        if pod:
            life, restarts = pod.lives[-1], described["spec"]["restartPolicy"] == "OnFailure"
            if deleted and not pod.kill_at:
                pod.kill_at = time.monotonic() + metadata["deletionGracePeriodSeconds"]
                life.signal(signal.SIGTERM)
            if deleted and time.monotonic() > pod.kill_at:
                life.signal(signal.SIGKILL)
            if life.ended.is_set() and life.code and restarts and not deleted:
                pod.lives.append(Life(pod.host, *pod.start))
            if (status := self._status(pod, restarts and not deleted)) != pod.status:
                call("PATCH", f"{path}/status", {"status": status}, check=False)
                pod.status = status
        if deleted and (pod is None or pod.status["phase"] != "Running"):
            call("DELETE", f"{path}?gracePeriodSeconds=0", check=False)

    def _status(self, pod, restarts):
        def state(life):
            ended = life.ended.is_set() and not (life.code and restarts and life is pod.lives[-1])
            return {"terminated": {"exitCode": life.code}} if ended else {"running": {}}

        states = list(map(state, pod.lives))
        own = {"name": pod.container["name"], "restartCount": len(states) - 1, "state": states[-1]}
        own |= {"lastState": [{}, *states][-2], "image": "", "imageID": "", "ready": False}
        ending = states[-1].get("terminated")
        phase = ("Failed" if ending["exitCode"] else "Succeeded") if ending else "Running"
        return {"phase": phase, "podIP": pod.host.address, "containerStatuses": [own]}

    def _create(self, described):
        (container,), spec = described["spec"]["containers"], described["spec"]
        own = self._folder / described["metadata"]["uid"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        mounts = {
            mount["mountPath"]: self._mount(volumes[mount["name"]], own / mount["name"], spec)
            for mount in container["volumeMounts"]
        }
        env = {
            "PATH": f"{sys.prefix}/bin:/usr/bin:/bin",
            "KUBERNETES_SERVICE_HOST": GATEWAY,
            "KUBERNETES_SERVICE_PORT": "443",
            # KFP can inject one, and nothing of trainpool's may use it.
            "HTTP_PROXY": f"http://{GATEWAY}:9",
            OWNER: os.environ[OWNER],
            **self.image_env,
        }
        for entry in container.get("env", []):
            is_optional = any(each.get("optional") for each in entry.get("valueFrom", {}).values())
            with contextlib.suppress(*(_Missing, KeyError) if is_optional else ()):
                env[entry["name"]] = self._value(entry, described, env)
        command = [_expand(part, env) for part in container["command"] + container.get("args", [])]
        pod = Pod(described, self.network.add_host(private_files=True, mounts=mounts))
        self.before_start(pod, command, env)
        context = spec.get("securityContext", {}) | container.get("securityContext", {})
        if user := context.get("runAsUser"):
            command = ["setpriv", f"--reuid={user}", "--clear-groups", "--pdeathsig=keep", *command]
        pod.start = command, env
        pod.lives.append(Life(pod.host, command, env))
        self.pods[described["metadata"]["uid"]] = pod
        return pod

    def _data(self, kind, name):
        reply = self.namespace.call("GET", f"{kind.lower()}s/{name}", check=False)
        if reply.status_code == 404:
            raise _Missing
        data = reply.json()["data"]
        return {k: base64.b64decode(v).decode() if kind == "secret" else v for k, v in data.items()}

    def _mount(self, volume, folder, spec):
        """A folder to bind, or the options of a tmpfs."""
        if "emptyDir" in volume:
            return f"size={volume['emptyDir'].get('sizeLimit', '8G').rstrip('i')}"
        if "persistentVolumeClaim" in volume:
            return self.volume(volume["persistentVolumeClaim"]["claimName"])
        if "projected" in volume:
            files = {
                "token": self.namespace.token(spec["serviceAccountName"]),
                "namespace": self._name,
            }
            with open(self.namespace.plane.certificate) as file:
                files["ca.crt"] = file.read()
        elif "secret" in volume:
            files = self._data("secret", volume["secret"]["secretName"])
        else:
            files = self._data("configMap", volume["configMap"]["name"])
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder

    def _value(self, entry, described, env):
        if "valueFrom" not in entry:
            return _expand(entry.get("value", ""), env)
        ((kind, source),) = entry["valueFrom"].items()
        if kind != "fieldRef":
            return self._data(kind.removesuffix("KeyRef"), source["name"])[source["key"]]
        value = described
        for quoted, plain in re.findall(r"\['(.*)'\]|(\w+)", source["fieldPath"]):
            value = value[quoted or plain]
        return value

    def _publish_names(self):
        """A pod has a name only through a headless Service that selects it."""
        running = [pod for pod in self.pods.values() if not pod.lives[-1].ended.is_set()]
        lines = ["127.0.0.1 localhost"]
        for service in self.namespace.list("services") if running else []:
            name, spec = service["metadata"]["name"], service["spec"]
            assert spec["clusterIP"] == "None" and spec["publishNotReadyAddresses"]
            for pod in running:
                if spec["selector"].items() <= pod.described["metadata"].get("labels", {}).items():
                    own = pod.described["spec"]
                    full = f"{own.get('hostname')}.{name}" if own.get("subdomain") == name else name
                    lines.append(f"{pod.host.address} {full}")
        for pod in running:
            with pod.host.hosts_file.open("r+") as file:
                file.write("\n".join(lines).ljust(4000, "\n"))
