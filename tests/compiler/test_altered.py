"""A value that a platform would change is refused, and any other is sent as it is."""

import json

import pytest
from kfp import dsl

import trainpool
from tests.rigs.kubeflow_api import Pipelines
from tests.samples.pipelines import config


@dsl.component(base_image="python:3.11")
def train(text: str, options: dict):
    pass


@dsl.pipeline
def texts(text: str = "plain", options: dict = {}):
    train(text=text, options=options).set_env_variable("OWN", "1")


def submitted(api, **parameters):
    settings = {**config("kubeflow", replicas=2), "kubeflow": {"host": api.url}}
    trainpool.submit(texts, settings, parameters)
    return api.runs[-1]["runtime_config"]["parameters"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("run {{workflow.name}}", "Argo takes {{workflow.name}}"),
        ("{{ inputs.parameters.x }}", "Argo takes"),
        ("{{=1+1}}", "Argo takes"),
        ("costs $$5", "turns $$ into $"),
        ("$(KFP_POD_NAME)", "replaces $(KFP_POD_NAME)"),
        ("$(OWN)", "replaces $(OWN)"),
        ("{{$.pipeline_job_name}}", "for a placeholder"),
    ],
)
def test_what_would_be_altered_is_refused(text, cause):
    with Pipelines() as api:
        for name, value in (("text", text), ("options", {"deep": [text]})):
            with pytest.raises(trainpool.InputError, match=f"^parameter {name}: ") as refusal:
                submitted(api, **{name: value})
            assert cause in str(refusal.value)
        assert not api.runs


def test_what_a_real_kubeflow_left_alone_is_sent():
    text = "{{ user }} $(HOME) $5 {a} " + json.dumps({"a": {"b": 1}})
    with Pipelines() as api:
        assert submitted(api, text=text) == {"text": text}


def test_a_constant_of_a_selected_task_is_refused_only_where_it_would_be_altered():
    @dsl.pipeline
    def fixed():
        train(text="{{workflow.uid}}", options={})

    with pytest.raises(trainpool.InputError, match="task train: input text: it would not arrive"):
        trainpool.compile(fixed, config("kubeflow"), "refused.yaml")
    trainpool.compile(fixed, config("vertex"), "vertex.yaml")
