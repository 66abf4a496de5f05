"""A credential is known by its value, and never compiled, submitted, packed or logged.

All values here are made up.
"""

import base64
import json
from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs.processes import BIN, ROOT, Started
from tests.rigs.project import write_files
from tests.samples.pipelines import config
from trainpool.components import script_component
from trainpool.packaging import sources
from trainpool.packaging.credentials import is_credential
from trainpool.runtime.system import secrets

HF = "hf_" + "Qw7Er9Ty" * 4
KEY = base64.b64encode(b"not a real client key, 0123456789").decode()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("notes", f"use {HF} here"),
        ("url", "postgres://me:hunter22@db.invalid/x"),
        ("WANDB_API_KEY", "0f" * 20),
        ("db_password", "sesame!"),
        ("apiKey", "abcdEFGH1234"),
        ("authorization", "Bearer abcd1234efgh5678"),
        ("url", "postgres://me:20481024@db.invalid/x"),
        ("url", "postgres://me:%23hunter@db.invalid/x"),
        ("storage", f"AccountName=a;AccountKey={KEY}"),
        ("account", json.dumps("-----BEGIN PRIVATE KEY-----\r\nMADEUP")),
    ],
)
def test_a_credential(name, value):
    assert is_credential(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eos_token", "<|endoftext|>"),
        ("pad_token", "[PAD123456]"),
        ("stop_token", "Observation"),
        ("secret", "team-login-v2"),
        ("DB_PASSWORD", "login/password"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/var/run/key1234.json"),
        ("HF_TOKEN", "${HF_TOKEN}"),
        ("index", "https://me:${PASSWORD}@index.invalid/simple"),
        ("function", "hf_hub_download_with_retries"),
        ("commit", "0f" * 20),
        ("pad_token", "madeupword0001"),
        ("HF_TOKEN", "hf_your_token_here"),
        ("notes", "export HF_TOKEN=hf_" + "X" * 34),
        ("notes", "import AutoModelForCausalLM as hf_AutoModelForCausalLM"),
        ("protein", "ASIAKLMNPQRSTVWYACDEFGHIK"),
        ("url", "postgresql://scott:tiger@localhost/test"),
        ("url", "amqp://guest:guest@queue"),
        ("url", "scheme://[user:passwd@]proxy:port"),
        ("data", "github://org:project@main/rows.csv"),
        ("image", "docker://python:3.11@sha256:" + "0f" * 32),
        ("json", '{"url":"http://a.invalid:8080","mail":"me@a.invalid"}'),
        ("notes", "-----BEGIN PRIVATE KEY-----\n<key bytes>"),
        ("password", "getpass.getpass()"),
    ],
)
def test_no_credential(name, value):
    assert not is_credential(name, value)


def test_files_with_credentials_stay_whatever_their_names():
    secret = {
        "notes/a.txt": HF,
        "login.json": json.dumps({"username": "me", "key": "0f3a9c7be15d4e2a"}),
        "adc.json": json.dumps({"type": "authorized_user", "refresh_token": "1//0gAbCd123456"}),
        "deploy/cluster.yaml": f"users:\n- user:\n    client-key-data: {KEY}\n",
        "settings.toml": 'password = "8fJ2kq0ZpL5vX1"',
        "login.py": f"login('{HF}')",
        "typed.txt": HF.encode("utf-16"),
        "track.py": f"os.environ['WANDB_API_KEY'] = '{'0f' * 20}'",
        "track.ipynb": json.dumps([f'wandb.login(key="{"0f" * 20}")']),
        "lib/credentials/saved.json": "{}",
        ".pgpass": "db.invalid:5432:db:me:x",
    }
    plain = {
        "tokenizer.json": json.dumps({"eos_token": "<|end|>", "vocab": {"password": 1234567}}),
        "client.py": "token = read_token_v2(path1)\npassword = args.password",
        "pinned.py": f"COMMIT = '{'0f' * 20}'",
        "lib/credentials/__init__.py": "",
        "README": "https://a.invalid/badge.svg?token=Pk8G9gg3y9",
        "chart.yaml": "password: ${DB_PASSWORD}\nsecret: team-login\nkey: 0f3a9c7be15d4e2a",
    }
    write_files("source", {**secret, **plain})
    listing = sources.list_folder(Path("source"))
    assert (listing.withheld.keys(), listing.files.keys()) == (secret.keys(), plain.keys())


@pytest.mark.parametrize("at", [100_000, (1 << 20) - 10, (2 << 20) - 2, 3 << 20])
@pytest.mark.parametrize("secret", [HF, "github_pat_" + "a1B2" * 9])
def test_a_large_data_file_with_a_token_is_refused(at, secret):
    rows = ("a/sk-Hynix-2024-results-are-in risk-free " + "x" * 58 + "\n") * 40_000
    write_files("source", {"rows.jsonl": rows})
    assert list(sources.list_folder(Path("source")).files) == ["rows.jsonl"]
    write_files("source", {"rows.jsonl": f"{rows[:at]} {secret} {rows[at:]}"})
    with pytest.raises(trainpool.InputError, match=f"rows.jsonl:{at // 100 + 1}: it holds a token"):
        sources.list_folder(Path("source"))
    assert not sources.list_folder(Path("source"), ["rows.jsonl"]).files


@dsl.component(base_image="python:3.11")
def train(options: dict = {}, eos_token: str = "<|endoftext|>") -> str:
    import os

    if options:
        raise RuntimeError(f"401 for {os.environ['KEY']!r}")
    return eos_token


def calling(**inputs):
    def own(options: dict = {}):
        train(**{"options": options, **inputs})

    return dsl.pipeline(own)


@pytest.mark.parametrize("target", ["vertex", "local"])
@pytest.mark.parametrize(
    ("inputs", "block", "parameters", "place"),
    [
        ({}, {"env": {"A": HF}}, {}, "env.A"),
        ({}, {"replicas": 2, "fallbacks": [{"env": {"A": HF}}]}, {}, "(env.A|fallbacks)"),
        ({}, {"secret_env": {"HF_TOKEN": HF}}, {}, "secret_env.HF_TOKEN"),
        ({}, {}, {"options": {"hub": {"token": "abcd1234efgh"}}}, "parameter options"),
        ({"eos_token": HF}, {}, {}, "task train: input eos_token"),
    ],
)
def test_none_is_compiled(target, inputs, block, parameters, place):
    with pytest.raises(trainpool.InputError, match=f"{place}: this is a credential") as refusal:
        trainpool.compile(calling(**inputs), config(target, **block), "out.yaml", parameters)
    assert HF not in str(refusal.value) and not Path("out.yaml").exists()


def test_none_is_compiled_in_a_loop_or_a_command():
    @dsl.container_component
    def login():
        return dsl.ContainerSpec(image="python:3.11", command=["login", f"--token={HF}"])

    @dsl.pipeline
    def loop():
        with dsl.ParallelFor([{"token": "abcd1234efgh"}]) as options:
            train(options=options)

    for pipeline, place in [(login, "its code or arguments"), (loop, "an item")]:
        with pytest.raises(trainpool.InputError, match=f"{place}: this is a credential"):
            trainpool.compile(pipeline, {}, "out.yaml")


def test_a_default_that_is_replaced_leaves_the_files_header_too():
    @dsl.pipeline
    def own(text: str = HF):
        """What it does."""
        train(eos_token=text)

    trainpool.compile(own, {}, "out.yaml", {"text": "plain"})
    text = Path("out.yaml").read_text()
    assert HF not in text and "[Default: 'plain']" in text and "Description: What it does." in text


def test_none_travels_with_a_script():
    write_files(".", {"a.py": "", "login.py": f"login('{HF}')"})
    with pytest.raises(trainpool.InputError, match="login.py: it holds a secret"):
        script_component("login.py")
    for args in ([HF], ["--api-key=abcd1234efgh"], ["--api-key", "abcd1234efgh"]):
        with pytest.raises(trainpool.InputError, match=f"item {len(args)} is a credential"):
            script_component("a.py", args=args)
    script_component("a.py", args=["--token", "{model}", "--pad-token=madeupword0001"])


def test_a_secret_is_hidden_wherever_a_stream_is_cut():
    secret = 'ab"ab/cd\nsecond line'
    secrets.hide([secret])
    try:
        text = f"a {secret} b {json.dumps(secret)} ab".encode()
        for cut in range(len(text)):
            hider = secrets.Hider()
            shown = hider.feed(text[:cut]) + hider.feed(text[cut:]) + hider.feed(b"", True)
            assert shown.replace(b"***\n", b"") == b'a *** b "***" ab'
    finally:
        secrets._FORMS.clear()


@pytest.mark.parametrize("user", ["", "a:", "ab:", "abc:"])
def test_a_secret_is_hidden_in_base64(user):
    forms = secrets.forms_of(["madeup-1234-secret"])
    header = base64.b64encode(f"{user}madeup-1234-secret".encode())
    assert len(secrets.hidden(header, forms).replace(b"***", b"")) <= 12 < len(header)


def test_a_short_secret_is_hidden_as_a_word_and_alters_no_path(monkeypatch):
    monkeypatch.setattr(secrets, "_WORDS", set())
    secrets.hide(["r00t", "1"])
    text = "me:r00t@db 'r00t' /r00t/a r00t.txt r00ts 1"
    assert secrets.hidden_text(text) == "me:***@db '***' /r00t/a r00t.txt r00ts 1"
    for cut in range(10):
        hider = secrets.Hider()
        assert hider.feed(b"is r00t.\n"[:cut]) + hider.feed(b"is r00t.\n"[cut:]) == b"is ***.\n"


def test_the_replica_hides_a_secret_from_the_console_and_every_file():
    block = {"replicas": 2, "launcher": "direct", "secret_env": {"KEY": "key"}}
    Path("trainpool.yaml").write_text(json.dumps(config(**block)))
    given = "--param", 'options={"api_key": "madeup5678given"}'
    command = [BIN / "trainpool", "run", f"{__file__}:train", "-v", *given]
    done = Started(command, {"KEY": "madeup'1234\\declared", "PYTHONPATH": str(ROOT)}).ends_with(1)
    files = [path for path in Path(".trainpool").rglob("*") if path.is_file()]
    assert "401 for" in done.output and {"rank-0.log", "verdict.json"} <= {p.name for p in files}
    for text in (done.output.encode(), *(path.read_bytes() for path in files)):
        assert b"madeup" not in text
