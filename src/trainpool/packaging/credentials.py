"""Recognise the values and the files that must not leave this machine."""

import re
from typing import Any

WITHHELD, HOLDS_A_SECRET = "(hidden)", "it holds a secret"
# What its issuer's prefix or its form gives away, under any name.
_ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(hf_(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{16}|gh[pousr]_[A-Za-z0-9]{30}"
    r"|github_pat_\w{20}|glpat-[\w-]{20}|sk-(?=[\w-]*[A-Z])(?=[\w-]*\d)[\w-]{20}|xox[abps]-\d[\w-]{10}"
    r"|A[KS]IA(?!\w{9}EXAMPLE)[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.[\w-]{20}|wandb_v1_\w{20}"
    r"|pypi-AgE[\w-]{20}|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10})"
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)")
_SECRET_NAME = re.compile(
    r"(token|secret|(?P<chosen>passw(or)?d|passphrase)|credentials?|auth(orization)?|key[_-]data"
    r"|(api|access|account|private|secret)[_-]?key([_-]id)?)$",
    re.IGNORECASE,
)
# A variable, a template, a tokenizer's token, a path, an address or a stand-in.
_REFERENCE = re.compile(
    r"[$<\[{%*/~.].*|\w+://.*|.*(xxx|changeme|example|your[_-]).*|pass(word)?|string|required|\d+",
    re.IGNORECASE,
)
_WORDS = re.compile(r"[A-Za-z]+\d{0,2}([-_./: ][A-Za-z]*\d{0,3})+")

_FILE_NAME = re.compile(
    r"\.env(rc)?(\..*)?|.*\.env|id_(rsa|dsa|ecdsa|ed25519).*|.*\.(pem|key|p12|pfx|ppk|jks|keystore)"
    r"|\.(netrc|pypirc|npmrc|git-credentials|ssh|aws|azure|kube|gnupg|docker|pgpass|htpasswd"
    r"|vault-token)|(application_default_)?credentials(\.json)?|kaggle\.json",
    re.IGNORECASE,
)
_SETTINGS = re.compile(r"[^.]*|\.[^.]*|.*\.(json|ya?ml|toml|ini|cfg|cnf|conf|properties|txt|sh)")
_SETTING = re.compile(r"""([\w.-]{3,60})["']?[ \t]*[:=][ \t]*["']?([^\s"',}]{6,})""")
_HINTS = (
    "hf_ ghp_ gho_ ghu_ ghs_ ghr_ _pat_ glpat- sk- xox AKIA ASIA AIza ya29. wandb_v1 pypi-A eyJ @"
)
# In a larger file, such a value is more likely a row of data than a way to sign in.
SMALL_BYTES = 1 << 16
SEARCHED_BYTES = 1 << 20


def has_credential(text: str) -> bool:
    passwords = (found for found in _URL_PASSWORD.findall(text) if not _REFERENCE.fullmatch(found))
    return bool(_ISSUED.search(text) or _PRIVATE_KEY.search(text) or any(passwords))


def is_credential(name: str, value: str) -> bool:
    """A name alone never makes one: `eos_token` is no secret."""
    if has_credential(value):
        return True
    named, value = _SECRET_NAME.search(name), re.sub(r"^(Bearer|Basic) ", "", value)
    if named and re.match(r"(hf|gh[pousr])_\w{8}", value):
        return True
    if not named or len(value) < 6 or _REFERENCE.fullmatch(value) or _WORDS.fullmatch(value):
        return False
    is_mixed = re.search(r"\d", value) and re.search("[A-Za-z]", value)
    return bool(named["chosen"] or is_mixed or len(value) >= 24) and " " not in value


def without_credentials(value: Any, name: str = "") -> Any:
    """A copy in which each credential is hidden, at any depth."""
    if isinstance(value, dict):
        return {key: without_credentials(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item, name) for item in value]
    return WITHHELD if isinstance(value, str) and is_credential(name, value) else value


def by_name(name: str) -> str | None:
    return "it may hold secrets" if any(map(_FILE_NAME.fullmatch, name.split("/"))) else None


def by_contents(name: str, head: bytes) -> str | None:
    """`head` is the file's first SEARCHED_BYTES."""
    text, name = head.decode("latin-1"), name.rpartition("/")[2].lower()
    if _PRIVATE_KEY.search(text):
        return "it holds a private key"
    if len(head) > SMALL_BYTES and not name.endswith((".py", ".ipynb")):
        return None
    # The patterns are slow, so they see only the lines that may match.
    hints = [hint for hint in _HINTS.split() if hint in text and (hint != "@" or "://" in text)]
    lines = [line for line in text.splitlines() for hint in hints if hint in line] if hints else []
    is_found = any(map(has_credential, lines))
    if not is_found and _SETTINGS.fullmatch(name):
        # Kaggle and others call it only the key of a user.
        has_user = re.search(r"""\buser(name)?["']?\s*[:=]""", text)
        pairs = (
            ("api_key" if k == "key" and has_user else k, v) for k, v in _SETTING.findall(text)
        )
        is_found = any(
            is_credential(key, value) for key, value in pairs if _SECRET_NAME.search(key)
        )
    return HOLDS_A_SECRET if is_found else None
