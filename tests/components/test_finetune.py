"""With a real pretrained model, and a real S3 server on a network that has no way out."""

import json
import os
from pathlib import Path
from urllib.parse import unquote

import pytest
from kfp import dsl

import trainpool
from tests.rigs.network import Host
from tests.rigs.processes import BIN, ROOT, Started, a_rank, overrides, wait_for
from tests.rigs.processes import trainpool as command
from tests.rigs.web import Service
from trainpool.components import finetune

pytestmark = pytest.mark.slow
MODEL = "distilbert/distilgpt2"
BLOCK = {"enabled_for_node_names": "finetune", "launcher": "direct"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model of a few random weights, for what needs no pretrained one."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder, tokenizer = tmp_path_factory.mktemp("tiny"), AutoTokenizer.from_pretrained(MODEL)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def rows():
    Path("rows.csv").write_text(
        "q;a\n" + "".join(f"Count to {n};{'1 ' * n}\n" for n in range(1, 21))
    )
    return {"data": os.path.abspath("rows.csv"), "prompt_column": "q", "completion_column": "a"}


def pipeline_of(**inputs):
    @dsl.pipeline
    def pipeline():
        finetune(**{"max_steps": 3, "learning_rate": 0.01, "global_batch_size": 4, **inputs})

    return pipeline


def answer(folder, question):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, chat = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": question}]
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder)
    return tokenizer.decode(model.generate(**asked, max_new_tokens=4, do_sample=False)[0])


def run_example(*arguments, **settings):
    # The longest row just fits, and the report's samples are then short.
    values = f"base_model={MODEL}", "max_steps=20", "max_length=34"
    given = [*(f"--param={value}" for value in values), "--json", *arguments]
    example = ROOT / "pipelines" / "finetune.py"
    return command("run", example, *given, *overrides(**BLOCK, **settings))


@pytest.mark.repeat
def test_a_pretrained_model_learns_on_one_replica():
    losses = run_example().ends_with(0).json["outputs"]
    assert losses["loss_after"] < losses["loss_before"] / 2


def test_a_pretrained_model_learns_resumes_and_loads():
    two = run_example("--param", "export_uri=exported", replicas=2, max_restarts=1)
    wait_for(lambda: two.process.poll() or list(Path(".trainpool").rglob("complete.json")))
    a_rank(0).kill()
    assert "resumed from step" in two.ends_with(0).stderr
    assert two.json["outputs"]["loss_after"] < two.json["outputs"]["loss_before"] / 2
    outputs = two.json["tasks"]["finetune"]["outputs"]
    assert sorted(os.listdir("exported")) == sorted(os.listdir(outputs["model"]["uri"]))
    assert (
        json.loads(Path("exported/adapter_config.json").read_text())["base_model_name_or_path"]
        == MODEL
    )
    assert "assistant:\nORDER" in answer("exported", "The heater in the lobby smells of smoke.")
    page = Path(outputs["report"]["uri"]).read_text()
    assert "<polyline" in page and page.count("<td>ORDER") >= 3


@pytest.mark.usefixtures("stock")
@pytest.mark.repeat
def test_fsdp_agrees_with_stock_kfp_and_merged_weights_load(tiny, rows):
    from transformers import AutoModelForCausalLM

    inputs = {"base_model": str(tiny), "lora_dropout": 0.0, **rows}
    expected = trainpool.preview(base_model=tiny, **rows)
    alone = finetune(
        max_steps=3, learning_rate=0.01, global_batch_size=4, merge=True, **inputs
    ).outputs
    sharded = pipeline_of(strategy="fsdp", gradient_checkpointing=True, merge=True, **inputs)
    outputs = (
        trainpool.run(sharded, {"distributed_training": {**BLOCK, "replicas": 2}})
        .tasks["finetune"]
        .outputs
    )
    trained = outputs["metrics"].metadata
    assert (trained["training_rows"], expected.training_rows, trained["held_out_rows"]) == (
        18,
        18,
        2,
    )
    for name in ("loss_before", "loss_after"):
        assert outputs[name] == pytest.approx(alone[name], abs=1e-4)
    base, first, second = (
        AutoModelForCausalLM.from_pretrained(folder).model.layers[1].mlp.up_proj.weight
        for folder in (tiny, alone["model"].path, outputs["model"].uri)
    )
    assert first.allclose(second, atol=1e-3) and not first.allclose(base, atol=1e-3)


@pytest.mark.repeat
def test_from_and_to_s3(tiny, rows):
    import boto3

    env = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9000", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "test")
    env |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    host = Host("s3")
    server = Started(host.wrap([BIN / "moto_server", "-p", "9000"]))
    try:
        server.says("Running on")
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
        config = boto3.session.Config(proxies={})
        s3 = boto3.client(
            "s3", "us-east-1", endpoint_url=env["AWS_ENDPOINT_URL"], config=config, **keys
        )
        host.call(lambda: s3.create_bucket(Bucket="bucket"))
        for key, path in {
            "rows.csv": Path("rows.csv"),
            **{f"base/{p.name}": p for p in tiny.iterdir()},
        }.items():
            host.call(
                lambda k=key, p=path: s3.put_object(Bucket="bucket", Key=k, Body=p.read_bytes())
            )
        places = {
            "base_model": "s3://bucket/base/",
            "data": "s3://bucket/rows.csv",
            "export_uri": "s3://bucket/out",
        }
        pipeline = pipeline_of(**{**rows, **places}, precision="bf16", strategy="fsdp")
        run = host.wrap([BIN / "trainpool", "run", "p.yaml"])
        secrets = {name: "s3/key" for name in env if name.startswith("AWS_")}
        rehearsed = {"target": "kubeflow", "distributed_training": {**BLOCK, "secret_env": secrets}}
        trainpool.compile(pipeline, rehearsed, "p.yaml")
        Started(run, env).ends_with(0)
        assert Path(".trainpool/runs/0001/finetune/export/adapter_config.json").exists()
        assert "/bucket/out" not in server.output
        trainpool.compile(
            pipeline, {"distributed_training": {**BLOCK, "nproc_per_node": 2}}, "p.yaml"
        )
        Started(run, env).ends_with(0)
        assert server.output.count("GET /bucket/base/model.safetensors") == 2
        config = host.call(
            lambda: s3.get_object(Bucket="bucket", Key="out/adapter_config.json")["Body"].read()
        )
        assert json.loads(config)["base_model_name_or_path"] == "s3://bucket/base/"
        refused = Started(run, env).ends_with(1)
        assert (
            "s3://bucket/out is not empty" in refused.last_lines and "step 1" not in refused.stderr
        )
    finally:
        server.process.kill()
        host.close()


class CloudStorage(Service):
    def __init__(self, host):
        super().__init__(host)
        self.objects = {}

    def answer(self, call):
        def described(name):
            return {"bucket": "bucket", "name": name, "size": str(len(self.objects[name]))}

        name = unquote(call.path.partition("/o/")[2])
        if call.method == "POST":
            name = call.query.get("name") or json.loads(call.body)["name"]
            return 200, {}, ("Location", f"{self.url}/upload/o/{name}")
        if call.method == "PUT":
            self.objects[name] = call.body.decode()
        if not name:
            return 200, {
                "items": [
                    described(n) for n in self.objects if n.startswith(call.query.get("prefix", ""))
                ]
            }
        if name not in self.objects:
            return 404, {}
        if call.method == "DELETE":
            return 200, self.objects.pop(name)
        return 200, self.objects[name] if call.query.get("alt") == "media" else described(name)


def test_to_and_from_cloud_storage():
    code = """if True:
        from trainpool.components.llm.destination import Export
        from trainpool.components.llm.data.remote_files import download
        Export("gs://bucket/out", True).copy("model")
        print(open(download("gs://bucket/out", "back", "base_model") + "/inner/weights").read())
        Export("gs://bucket/out", True)
    """
    os.makedirs("model/inner")
    Path("model/inner/weights").write_text("the weights")
    host = Host("storage")
    with CloudStorage(host) as storage:
        env = {"STORAGE_EMULATOR_HOST": storage.url, "no_proxy": "127.0.0.1"}
        done = Started(host.wrap(["python3", "-c", code]), env).ends_with(1)
    host.close()
    assert storage.objects == {"out/inner/weights": "the weights"}
    assert "the weights" in done.stdout and "gs://bucket/out is not empty" in done.stderr
