"""What Argo and Kubernetes replace in a value, which reaches its step as an argument of pods."""

import re
from collections.abc import Container

ARGO_TAG = re.compile(
    r"\{\{\s*(=|(workflow|cronworkflow|inputs|outputs|tasks|steps|pod|node|lastRetry|item)\."
    r"|(item|retries)\s*(?=\}\}))[^}]{0,40}\}{0,2}"
)
# Those that a driver's or a step's pod always has. Kubernetes leaves any other as it is.
_OF_EVERY_POD = re.compile(
    r"(KFP|ARGO|KUBERNETES|METADATA_GRPC)_\w+|\w+_SERVICE_(HOST|PORT)|NAMESPACE"
)


def alteration(text: str, variables: Container[str]) -> str | None:
    if tag := ARGO_TAG.search(text):
        return f"Argo takes {tag[0]} for a tag of its own"
    if "$$" in text:
        return "Kubernetes turns $$ into $"
    for name in re.findall(r"\$\((\w+)\)", text):
        if name in variables or _OF_EVERY_POD.fullmatch(name):
            return f"Kubernetes replaces $({name}) with that variable"
    return None
