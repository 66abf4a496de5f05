"""Statuses as Google's proto describes them, and refusals as users have reported them."""

import json

import pytest

from trainpool.results import TaskStatus
from trainpool.targets.vertex.client import refusals
from trainpool.targets.vertex.client.records import Record
from trainpool.targets.vertex.client.status import status_of

ACCOUNT = "runs@p.iam.gserviceaccount.com"
DEFAULT = "123-compute@developer.gserviceaccount.com"
METADATA = "Failed to create pipeline job. Error: Permission 'aiplatform.metadataStores.get' denied"
BUCKET = f"Service account `{DEFAULT}` does not have `[storage.objects.get]` IAM permission(s)"
ACT_AS = f"You do not have permission to act as service_account: {ACCOUNT}. (or it may not exist)."


def status(state, tasks=(), **fields):
    from google.cloud.aiplatform_v1.types import PipelineJob

    from trainpool.targets.vertex.client.connection import as_json

    job = {"name": "projects/1/locations/l/pipelineJobs/run-1", "state": f"PIPELINE_STATE_{state}"}
    job |= {
        "jobDetail": {"taskDetails": tasks},
        "runtimeConfig": {"gcsOutputDirectory": "gs://b/x"},
    }
    parsed = as_json(PipelineJob.from_json(json.dumps(job | fields)))
    return status_of(Record(parsed), "run-1", "", "p", lambda *_: {})


def test_every_task_is_shown_with_what_happened_to_it():
    retried = [{"state": "PENDING", "error": {"message": "Resources are insufficient"}}]
    tasks = [
        {"taskName": "run-1", "state": "RUNNING"},
        {"taskName": "load", "state": "SKIPPED"},
        {"taskName": "gated", "state": "NOT_TRIGGERED"},
        {"taskName": "looped", "parentTaskId": "7", "state": "SKIPPED"},
        {"taskName": "looped", "state": "SUCCEEDED", "pipelineTaskStatus": retried},
        {"taskName": "train", "state": "PENDING", "pipelineTaskStatus": retried},
    ]
    found = status("RUNNING", tasks)
    assert found.tasks == {
        "load": TaskStatus("succeeded", cached=True),
        "gated": TaskStatus("skipped"),
        "looped": TaskStatus("succeeded"),
        "train": TaskStatus("pending"),
    }
    assert found.error == "train: Vertex is trying again after: Resources are insufficient"


@pytest.mark.parametrize(
    ("said", "account", "remedy"),
    [
        (METADATA, ACCOUNT, f"p --member serviceAccount:{ACCOUNT} --role roles/aiplatform.user"),
        (METADATA, "", "Compute Engine default account. Set vertex.service_account"),
        (BUCKET, "", f"gs://b --member serviceAccount:{DEFAULT} --role roles/storage.objectAdmin"),
        (ACT_AS, ACCOUNT, f"The run's account, {ACCOUNT}, needs roles/iam.serviceAccountUser"),
    ],
)
def test_a_run_that_lacks_a_permission_says_whose(said, account, remedy):
    error = status("FAILED", error={"code": 7, "message": said}, serviceAccount=account).error
    assert error.startswith(said) and remedy in error


def test_what_the_submitter_lacks():
    assert refusals.at_creation(ACT_AS, "p", ACCOUNT, "gs://b").startswith("Your own account")
    own = "Permission 'aiplatform.pipelineJobs.create' denied on resource"
    assert refusals.at_creation(own, "p", ACCOUNT, "gs://b") is None
    off = "Vertex AI API has not been used in project p before or it is disabled."
    assert "gcloud services enable" in refusals.for_submitter(off, "p")
