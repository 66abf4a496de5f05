"""Put files in Cloud Storage or an S3 server, through those stores' own clients."""

import abc
import base64
import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from trainpool.errors import InputError, TrainpoolError
from trainpool.packaging.archive import Archive
from trainpool.runtime.system.transfer import hash_of

_PATIENCE_S = 30.0
KUBEFLOWS_OWN = """\
To use the one that Kubeflow Pipelines installs (with MinIO, forward svc/minio-service 9000):
  kubectl port-forward -n kubeflow deploy/seaweedfs 9000:8333 &
  key() { kubectl get secret -n NAMESPACE mlpipeline-minio-artifact -o jsonpath="{.data.$1}" \
| base64 -d; }
  export AWS_ENDPOINT_URL=http://localhost:9000
  export AWS_ACCESS_KEY_ID=$(key accesskey) AWS_SECRET_ACCESS_KEY=$(key secretkey)
and set `store: minio://mlpipeline/trainpool`. NAMESPACE is that of your runs. In a profile, set
`store: minio://mlpipeline/private-artifacts/NAMESPACE/trainpool`."""


class Refused(TrainpoolError):
    """The store does not allow the upload."""


class Stored(NamedTuple):
    size: int
    # What the store gives for its MD5. With encryption or an upload in parts, that is not one.
    md5: str


class Bucket(abc.ABC):
    """The methods take whole URIs."""

    @abc.abstractmethod
    def find(self, uri: str) -> Stored | None:
        """None also where we may not look: an account may be allowed only to write."""

    @abc.abstractmethod
    def write(self, uri: str, path: Path) -> bool:
        """The object appears whole or not at all. False if it turned out to be there."""

    @abc.abstractmethod
    def read(self, uri: str, into: IO[bytes]) -> None: ...

    def has_archive(self, uri: str, digest: str, own: Archive | None) -> bool:
        found = self.find(uri)
        if found is None:
            return False
        if own:
            with own.open() as file:
                if found == (own.size, hash_of(file, "md5")):
                    return True
        with tempfile.TemporaryFile() as copy:
            self.read(uri, copy)
            copy.seek(0)
            if hash_of(copy) != digest:
                raise altered(uri)
        return True


def altered(uri: str) -> TrainpoolError:
    tool = "gcloud storage rm " if uri.startswith("gs:") else "aws s3 rm "
    return TrainpoolError(
        f"{uri}: the store has other bytes under this name, so it was altered or cut short. "
        f"Delete it, and try again: {tool}{uri.replace('minio://', 's3://')}"
    )


def open_bucket(uri: str) -> Bucket:
    return _CloudStorage() if uri.startswith("gs://") else _S3(uri)


def _split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def _cut_short(uri: str, error: object) -> TrainpoolError:
    said = " ".join(str(error).split())[:300].rstrip(".")
    return TrainpoolError(
        f"{uri}: the store cannot be reached, or the upload was cut short: {said}. Nothing was "
        "started. Check the network or the port-forward, and try again; what is whole is kept."
    )


class _CloudStorage(Bucket):
    @functools.cached_property
    def _client(self) -> Any:
        from google.cloud import storage

        return storage.Client(project=None)

    @functools.cached_property
    def _patience(self) -> dict[str, Any]:
        from google.cloud.storage.retry import DEFAULT_RETRY

        return {"retry": DEFAULT_RETRY.with_timeout(_PATIENCE_S)}

    def find(self, uri: str) -> Stored | None:
        from google.api_core.exceptions import Forbidden, NotFound

        with self._blob(uri) as blob, contextlib.suppress(NotFound, Forbidden):
            blob.reload(**self._patience)
            return Stored(blob.size, base64.b64decode(blob.md5_hash or "").hex())
        return None

    def write(self, uri: str, path: Path) -> bool:
        from google.api_core.exceptions import PreconditionFailed

        # Never replaced: a replica that is reading it through /gcs would fail.
        with self._blob(uri) as blob, contextlib.suppress(PreconditionFailed):
            blob.chunk_size = 16 << 20
            with path.open("rb") as file:
                size = path.stat().st_size
                blob.upload_from_file(file, size=size, if_generation_match=0, **self._patience)
            return True
        return False

    def read(self, uri: str, into: IO[bytes]) -> None:
        with self._blob(uri) as blob:
            blob.download_to_file(into, raw_download=True, **self._patience)

    @contextlib.contextmanager
    def _blob(self, uri: str) -> Iterator[Any]:
        from google.api_core import exceptions
        from google.auth import exceptions as auth

        bucket, key = _split(uri)
        try:
            yield self._client.bucket(bucket).blob(key)
        except exceptions.Forbidden:
            raise Refused(
                f"{uri}: Cloud Storage refused the upload. You need roles/storage.objectCreator "
                f"and roles/storage.objectViewer on the bucket {bucket}, or another `store`."
            ) from None
        except exceptions.NotFound:
            raise InputError(
                f"{uri}: the bucket {bucket} does not exist, and trainpool creates none. "
                f"Run: gcloud storage buckets create gs://{bucket}"
            ) from None
        except (auth.DefaultCredentialsError, auth.RefreshError, exceptions.Unauthorized):
            raise TrainpoolError(
                "no valid Google credentials were found. Run: gcloud auth application-default "
                "login, or set GOOGLE_APPLICATION_CREDENTIALS."
            ) from None
        except Exception as error:  # Its errors for a damaged upload differ between versions.
            raise _cut_short(uri, getattr(error, "cause", None) or error) from None


class _S3(Bucket):
    def __init__(self, uri: str) -> None:
        import boto3
        from botocore.config import Config

        # Many S3 servers cannot read the checksums that newer clients send in a trailer.
        checksums = dict.fromkeys(
            ("request_checksum_calculation", "response_checksum_validation"), "when_required"
        )
        config = Config(connect_timeout=_PATIENCE_S / 3, retries={"mode": "standard"}, **checksums)
        has_server = any(re.match("AWS_(ENDPOINT_URL|PROFILE)", name) for name in os.environ)
        no_server = InputError(
            f"{uri}: set AWS_ENDPOINT_URL to the address of that store.\n{KUBEFLOWS_OWN}"
        )
        # Before the client is made, since that looks for credentials.
        if uri.startswith("minio://") and not has_server:
            raise no_server
        with self._explained(uri):
            self._client = boto3.Session().client("s3", config=config)
        if uri.startswith("minio://") and self._client.meta.endpoint_url.endswith("amazonaws.com"):
            raise no_server

    def find(self, uri: str) -> Stored | None:
        bucket, key = _split(uri)
        with self._explained(uri):
            try:
                found = self._client.head_object(Bucket=bucket, Key=key)
            except self._client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] in (403, 404):
                    return None
                raise
        return Stored(found["ContentLength"], found["ETag"].strip('"'))

    def write(self, uri: str, path: Path) -> bool:
        bucket, key = _split(uri)
        with self._explained(uri), path.open("rb") as file:
            if path.stat().st_size > 1 << 30:
                self._client.upload_fileobj(file, bucket, key)
            else:
                md5 = base64.b64encode(bytes.fromhex(hash_of(file, "md5"))).decode()
                file.seek(0)
                self._client.put_object(Bucket=bucket, Key=key, Body=file, ContentMD5=md5)
        return True

    def read(self, uri: str, into: IO[bytes]) -> None:
        with self._explained(uri):
            self._client.download_fileobj(*_split(uri), into)

    @contextlib.contextmanager
    def _explained(self, uri: str) -> Iterator[None]:
        from botocore import exceptions

        keys = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        own = f"\n{KUBEFLOWS_OWN}" if uri.startswith("minio://") else ""
        try:
            yield
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise TrainpoolError(f"{uri}: no credentials were found. Set {keys}.{own}") from None
        except (ValueError, exceptions.ProfileNotFound, exceptions.ParamValidationError) as error:
            raise InputError(f"{uri}: {error}. Check `store` and the AWS_ variables.") from None
        except exceptions.ClientError as error:
            code = error.response["Error"].get("Code")
            if code == "NoSuchBucket":
                raise InputError(
                    f"{uri}: the bucket does not exist, and trainpool creates none. "
                    f"Run: aws s3 mb s3://{_split(uri)[0]}"
                ) from None
            if error.response["ResponseMetadata"]["HTTPStatusCode"] in (401, 403):
                raise Refused(
                    f"{uri}: the store refused the upload ({code}). Check that {keys} may write "
                    f"there, or name another `store`.{own}"
                ) from None
            raise _cut_short(uri, error) from None
        except (exceptions.BotoCoreError, OSError) as error:
            raise _cut_short(uri, error) from None
