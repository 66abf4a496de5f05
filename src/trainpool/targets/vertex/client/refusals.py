"""Tell whose permission is missing: the submitter's, or that of the run's service account."""

import re

_ACT_AS = re.compile(r"act as service.?account|iam\.serviceAccounts\.actAs", re.IGNORECASE)
# Vertex checks these for the run's account while it creates the run. The first names no account.
_OF_THE_RUN = re.compile(
    r"aiplatform\.(metadataStores|contexts|executions|artifacts|customJobs)\.\w+"
    r"|storage\.(objects|buckets)\.\w+|service account \S+ does not have",
    re.IGNORECASE,
)
_API_OFF = re.compile(r"has not been used in project|SERVICE_DISABLED|API .*is disabled")
_ACCOUNT = re.compile(r"[\w.-]{1,100}@[\w.-]{1,100}\.gserviceaccount\.com")
_DEFAULT = "the project's Compute Engine default account"


def for_submitter(said: str, project: str) -> str:
    if _API_OFF.search(said):
        return f"Run: gcloud services enable aiplatform.googleapis.com --project {project}"
    return f"Your own account needs roles/aiplatform.user on {project}."


def at_creation(said: str, project: str, account: str | None, root: str) -> str | None:
    """For a request to start a run, where it is not simply the submitter's role that is missing."""
    if _ACT_AS.search(said):
        return (
            f"Your own account needs roles/iam.serviceAccountUser on the run's account, "
            f"{_named(said) or account or _DEFAULT}, which must exist. See vertex.service_account."
        )
    return _for_run(said, project, account, root)


def during_run(said: str, project: str, account: str | None, root: str) -> str | None:
    """For the error of a run, in which only its own account acts."""
    if _ACT_AS.search(said):
        return (
            f"The run's account, {account or _DEFAULT}, needs roles/iam.serviceAccountUser on "
            f"the job's account, {_named(said) or 'even if that is itself'}."
        )
    return _for_run(said, project, account, root)


def _for_run(said: str, project: str, account: str | None, root: str) -> str | None:
    if not _OF_THE_RUN.search(said):
        return None
    account = _named(said) or account
    member = f"--member serviceAccount:{account or 'ACCOUNT'}"
    bucket = "/".join(root.split("/")[:3]) or "gs://BUCKET"
    first = "Run" if account else "Set vertex.service_account to an ACCOUNT of your own, and run"
    return (
        f"It is the run's account that lacks this, not yours: {account or _DEFAULT}. {first}:\n"
        f"  gcloud projects add-iam-policy-binding {project} {member} "
        "--role roles/aiplatform.user\n"
        f"  gcloud storage buckets add-iam-policy-binding {bucket} {member} "
        "--role roles/storage.objectAdmin"
    )


def _named(said: str) -> str | None:
    found = _ACCOUNT.search(said)
    return found[0] if found else None
