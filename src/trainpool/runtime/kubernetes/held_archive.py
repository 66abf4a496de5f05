"""The step that copies one archive out of the run's own pipeline, where it is held as text.

Its command is the text of this file. So it imports nothing of trainpool's, and has no `$` and no
doubled brace, on which the platform would act.
"""

import base64
import hashlib
import http.client
import os
import re
import ssl
import sys
import time
from typing import Any

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount/"
KFP_TOKEN = "/var/run/secrets/kfp/token"


def read(path: str) -> str:
    with open(path) as file:
        return file.read().strip()


def get(host: str, port: str, route: str, token: str, authority: Any) -> str:
    """Without TLS where `authority` is None."""
    deadline = time.monotonic() + 60
    while True:
        link = http.client.HTTPConnection(host, int(port), timeout=30)
        if authority is not None:
            tls = ssl.create_default_context(cafile=authority or None)
            tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
            link = http.client.HTTPSConnection(host, int(port), timeout=30, context=tls)
        try:
            link.request("GET", route, None, {"Authorization": "Bearer " + read(token)})
            reply = link.getresponse()
            status, text = reply.status, reply.read().decode()
        except (OSError, http.client.HTTPException) as error:
            status, text = 503, repr(error)
        if status == 200:
            return text
        if (status < 500 and status != 429) or time.monotonic() > deadline:
            said = re.search(r'"message": ?"(.*?[^\\])"', text)
            raise OSError((said[1] if said else text)[:400].replace("\\", ""))
        time.sleep(1)


def from_workflow() -> str:
    # Up to KFP 2.17, each container is a parameter of the Workflow.
    env = os.environ
    name = env["ARGO_NODE_ID"].rpartition("-")[0]
    route = f"/apis/argoproj.io/v1alpha1/namespaces/{read(ACCOUNT + 'namespace')}/workflows/{name}"
    host, port = env["KUBERNETES_SERVICE_HOST"], env["KUBERNETES_SERVICE_PORT"]
    return get(host, port, route, ACCOUNT + "token", ACCOUNT + "ca.crt")


def from_server() -> str:
    # As an input, the run's id would keep every later task from the cache.
    words = read(f"/proc/{os.getppid()}/cmdline").split("\0")
    flags = dict(zip(words[: words.index("--")], words[1:]))
    has_tls = "--ml_pipeline_tls_enabled=true" in flags
    authority = flags.get("--ca_cert_path", "") if has_tls else None
    route = f"/apis/v2beta1/runs/{flags['--run_id']}?view=FULL"
    return get(flags["--ml_pipeline_server_address"], "8888", route, KFP_TOKEN, authority)


def main(path: str, digest: str, role: str) -> None:
    causes = []
    for source in [from_server, from_workflow] if os.path.exists(KFP_TOKEN) else [from_workflow]:
        try:
            found = re.search(digest + r':([^"\\]+)', source())
            if not found:
                raise OSError("the archive is not in the answer")
            table = {46: 36, 44: 123, 58: 125, 47: 60, 91: 62, 93: 38}
            data = base64.b85decode(found[1].translate(table))
            if hashlib.sha256(data).hexdigest() != digest:
                raise OSError("the archive was altered")
        except (OSError, LookupError, ValueError) as error:
            causes.append(f"{source.__name__.replace('_', ' the ')}: {error}")
            continue
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)
        return
    said = f"the pipeline's code cannot be read {'; nor '.join(causes)}\n"
    said += "Set `store` to a bucket, and start the run with `trainpool submit`."
    if denied := re.search(r'serviceaccount:(.*?):(.*?)" cannot', said):
        said += f" Or apply this with: kubectl apply -n {denied[1]} -f -\n"
        said += role.replace("pipeline-runner", denied[2])
    sys.exit("[trainpool] " + said)


if __name__ == "__main__":
    main(*sys.argv[1:])
