"""obstore clients for `s3://`, `gs://` and `az://`, with credentials from the usual places.

Left alone, obstore and botocore ask the cloud's metadata address for an identity when they find no key. That
happens here only when PULMO_CLOUD_IDENTITY=1; otherwise requests without a key go unsigned.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pulmo_ray.base.errors import InputError, OutageError
from pulmo_ray.base.log import log

_KEY_VARIABLES = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "az": (
        *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_TOKEN"),
        *("AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_USE_AZURE_CLI", "AZURE_STORAGE_SAS_TOKEN"),
    ),
}
# A request is tried again for this long. That is longer than one may take, or a stalled one would never be retried.
RETRY_S, _REQUEST_S, _STALL_S = 150, 120, 30
# botocore renews temporary keys only in their last 15 minutes, so they must be asked for more often than that.
_KEYS_TTL = timedelta(minutes=10)
_REMIND_S, _HURRIED_S = 20, 3
# Until this time, no request is waited for longer than `_HURRIED_S`.
_hurried_until = 0.0
T = TypeVar("T")


def locate(url: str) -> tuple[Any, str]:
    """The client for a URL's bucket, and the key within it."""
    scheme, _, rest = url.partition("://")
    if scheme not in _KEY_VARIABLES:
        raise InputError(f"{url}: '{scheme}://' is not supported. Use a local path, s3://, gs:// or az://.")
    bucket, _, key = rest.partition("/")
    prefixes = ("AWS_", "GOOGLE_", "AZURE_", "PULMO_")
    environment = tuple(item for item in os.environ.items() if item[0].startswith(prefixes))
    return _client(scheme, bucket, environment), key.strip("/")


@cache
def _client(scheme: str, bucket: str, environment: tuple[tuple[str, str], ...]) -> Any:
    from obstore import store

    backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2}
    options = {
        "retry_config": {"max_retries": 10_000, "retry_timeout": timedelta(seconds=RETRY_S), "backoff": backoff},
        "client_options": {"allow_http": True, "timeout": f"{_REQUEST_S}s", "read_timeout": f"{_STALL_S}s"},
    }
    kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[scheme]
    return kind(bucket, **options, **settings(scheme, dict(environment)))


def settings(scheme: str, env: dict[str, str]) -> dict[str, Any]:
    """What obstore must be told beyond the variables that it reads itself."""
    found: dict[str, Any] = {}
    keyed = any(env.get(name) for name in _KEY_VARIABLES[scheme])
    if scheme == "s3":
        found = _aws_settings(env, wants_keys=not keyed)
        keyed |= "credential_provider" in found
    if scheme == "gs":
        keyed |= Path("~/.config/gcloud/application_default_credentials.json").expanduser().exists()
    if not keyed and env.get("PULMO_CLOUD_IDENTITY") != "1":
        found["skip_signature"] = True
    return found


def _aws_settings(env: dict[str, str], wants_keys: bool) -> dict[str, Any]:
    """Read the keys, region and endpoint from `aws configure` or `aws sso login`, which obstore does not do itself."""
    files = [env.get("AWS_CONFIG_FILE", "~/.aws/config"), env.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")]
    if not wants_keys and not any(Path(file).expanduser().exists() for file in files):
        return {}
    import boto3
    import botocore.session
    from botocore.configprovider import ConfiguredEndpointProvider
    from obstore.auth.boto3 import Boto3CredentialProvider

    core = botocore.session.get_session()
    for metadata_source in ("iam-role", "container-role"):
        core.get_component("credential_provider").remove(metadata_source)
    # botocore does not read AWS_REGION, which must win over the profile's.
    session = boto3.Session(botocore_session=core, region_name=env.get("AWS_REGION"))
    endpoint = ConfiguredEndpointProvider(core.full_config, core.get_scoped_config(), "s3", env).provide()
    found: dict[str, Any] = {"region": session.region_name, "endpoint": None if "AWS_ENDPOINT" in env else endpoint}
    if wants_keys and session.get_credentials():
        found["credential_provider"] = Boto3CredentialProvider(session, ttl=_KEYS_TTL)
    return {name: value for name, value in found.items() if value}


def stop_waiting() -> None:
    """After an interruption or a long outage, keep the clean-up from waiting minutes for each of its requests."""
    global _hurried_until
    _hurried_until = time.monotonic() + 30


def request(url: str, call: Callable[[Any, str], T]) -> T:
    """Return `call(client, key)`. It runs in a thread, since obstore hears no Ctrl-C while it waits."""
    client, key = locate(url)
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(call(client, key))
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    started = time.monotonic()
    try:
        while not wait([answer], timeout=0.5).done:
            now = time.monotonic()
            if now < _hurried_until and now - started > _HURRIED_S:
                raise OutageError(f"{url}: storage does not answer. Finished work is kept; run again to resume.")
            if now - started > _REMIND_S:
                log.warning(f"Storage is slow to answer. Each request is tried for {RETRY_S} s; Ctrl-C stops.")
    except KeyboardInterrupt:
        stop_waiting()
        raise
    return answer.result()


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Turn the clients' errors into FileNotFoundError, InputError or OutageError."""
    from botocore.exceptions import BotoCoreError
    from obstore.exceptions import BaseError, GenericError, PermissionDeniedError, UnauthenticatedError

    try:
        yield
    except BotoCoreError as error:
        raise InputError(f"{url}: cannot load AWS credentials: {error}") from error
    except BaseError as error:
        text = str(error).partition("\n\nDebug source")[0].replace("\n", " ")
        # A listing reports every HTTP status as a GenericError.
        if isinstance(error, PermissionDeniedError | UnauthenticatedError) or "status code: 403" in text:
            raise InputError(
                f"{url}: access denied. Set the provider's credentials (such as AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY), or PULMO_CLOUD_IDENTITY=1 to use this machine's cloud identity."
            ) from error
        if "status code: 404" in text:
            raise FileNotFoundError(url) from error
        if "empty path segment" in text:
            raise InputError(
                f"{url} holds a key with '//' in it, and cannot be listed. Rename that key: {text}"
            ) from error
        if isinstance(error, GenericError) and "Error performing" not in text and "HTTP error" not in text:
            raise InputError(f"{url}: {text}") from error
        stop_waiting()
        raise OutageError(f"{url}: storage failed ({text}). Finished work is kept; run again to resume.") from error
