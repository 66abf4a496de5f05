"""A platform's cache must not take a URI for the data behind it."""

from pathlib import Path

import pytest
from kfp import dsl

import trainpool
from tests.rigs.kubeflow_api import Pipelines
from tests.rigs.project import write_files
from tests.samples.pipelines import IMAGE, config, simple
from trainpool.components import finetune, script_component
from trainpool.ir import first_run, loading
from trainpool.ir.caching import is_caching
from trainpool.ir.pipeline import Pipeline
from trainpool.targets.retrying import with_caching_as


@dsl.component(base_image=IMAGE)
def make(rows: dsl.Output[dsl.Dataset], place: str = "gs://b/latest") -> str:
    return place


@dsl.pipeline
def importing() -> dsl.Dataset:
    return dsl.importer("gs://b/latest", dsl.Dataset).output


def pipeline():
    Path("a.py").touch()

    def script(name, *args):
        return script_component("a.py", name=name, args=args, parameters={"text": "adam"})

    @dsl.pipeline
    def nightly(text: str = "sgd"):
        made = make()
        finetune(data="gs://b/latest.jsonl")
        script("in-args", "--data=gs://b/latest")()
        script("from-a-task")(text=made.outputs["Output"])
        script("imported")(dataset=dsl.importer("gs://b/latest", dsl.Dataset).output)
        script("handed-on")(dataset=importing().output)
        script("in-a-variable")().set_env_variable("DATA", "gs://b/latest")
        script("parameter")(text=text)
        script("made")(dataset=made.outputs["rows"])

    return nightly


NAMING = {"finetune", "in-args", "from-a-task", "imported", "handed-on", "in-a-variable"}


def uncached(found):
    own = (task for task in found.tasks if task.container and "trainpool" not in task.name)
    return {task.name for task in own if not is_caching(task)}


@pytest.mark.parametrize("selected", ["finetune", "made"])
def test_a_compiled_file_runs_them_each_time(selected):
    settings = config("vertex", enabled_for_node_names=selected)
    settings["vertex"] = {"pipeline_root": "gs://b/root"}
    trainpool.compile(pipeline(), settings, "p.yaml")
    assert uncached(loading.load("p.yaml")[0]) == {*NAMING, "parameter"}


def test_each_submitted_run_has_a_key_of_its_own_which_its_retry_keeps():
    with Pipelines() as api:
        settings = [
            config("kubeflow", enabled_for_node_names="made"),
            {"kubeflow": {"host": api.url}},
        ]
        for _ in range(2):
            trainpool.submit(pipeline(), settings)
    specs = [run["pipeline_spec"] for run in api.runs]
    first, second = (Pipeline(spec.get("pipeline_spec", spec)) for spec in specs)
    assert {task.name for task in first.tasks if first_run.has(task)} == {*NAMING, "make"}
    assert not uncached(first) and first_run.of(first, "") != first_run.of(second, "")
    trainpool.compile(pipeline(), settings, "p.yaml")
    retried = with_caching_as("its-id", first, loading.load("p.yaml")[0], None)
    assert first_run.of(retried, "") == first_run.of(first, "") and not uncached(retried)


def test_a_task_whose_cache_the_user_turned_off_keeps_it_off():
    @dsl.pipeline
    def repeated():
        finetune(data="gs://b/latest.jsonl").set_caching_options(False)

    trainpool.compile(repeated, {"target": "kubeflow"}, "p.yaml")
    submitted = loading.load("p.yaml")[0]
    first_run.pin(submitted, "its-id")
    assert uncached(submitted) == {"finetune"} and first_run.of(submitted, "") == "its-id"


@pytest.mark.parametrize(
    ("files", "is_cached"),
    [
        ({"a.py": "rows = read('gs://' + bucket)"}, False),
        ({"a.py": "", "conf/data.yaml": "path: /gcs/b/latest"}, False),
        ({"a.py": "def rows():\n    from google.cloud import bigquery"}, False),
        ({"a.py": "import numpy as np, psycopg2"}, False),
        ({"a.py": "from sklearn import datasets\nimport requests_of_mine\n# import boto3"}, True),
        ({"a.py": "# See https://a.invalid\ninit('env://')", "README.md": "gs://b"}, True),
    ],
)
def test_a_uri_or_a_client_in_the_source_counts(files, is_cached):
    write_files("source", files)
    settings = config("kubeflow", source="source", replicas=2)
    for component in (simple, script_component("source/a.py", "source")):
        trainpool.compile(component, settings, "p.yaml")
        assert uncached(loading.load("p.yaml")[0]) == (set() if is_cached else {"train"})


def test_a_task_that_logs_in_somewhere_counts():
    trainpool.compile(simple, config("kubeflow", secret_env={"PASSWORD": "db/key"}), "p.yaml")
    assert uncached(loading.load("p.yaml")[0]) == {"train"}


def test_a_plain_task_counts_in_a_file_only_if_it_is_selected():
    @dsl.component(base_image=IMAGE)
    def read(place: str):
        pass

    @dsl.pipeline
    def plain(text: str = "latest"):
        read(place="gs://b/latest")
        read(place="gs://b/latest")
        read(place=text)

    settings = config("kubeflow", enabled_for_node_names=["read", "read-3"])
    trainpool.compile(plain, settings, "p.yaml")
    assert uncached(loading.load("p.yaml")[0]) == {"read"}
