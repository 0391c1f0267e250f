"""obstore clients for `s3://`, `gs://` and `az://`, with credentials from the usual places.

Left alone, obstore and botocore ask the cloud's metadata address for an identity when they find no key. That
happens here only when PULMO_CLOUD_IDENTITY=1; otherwise requests without a key go unsigned.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from pulmo_ray.base.errors import InputError, OutageError

_KEY_VARIABLES = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "az": (
        *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_TOKEN"),
        *("AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_USE_AZURE_CLI"),
    ),
}
_RETRIES = {"max_retries": 10, "retry_timeout": timedelta(seconds=120)}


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

    options = {"retry_config": _RETRIES, "client_options": {"allow_http": True, "timeout": "300s"}}
    kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[scheme]
    return kind(bucket, **options, **settings(scheme, dict(environment)))


def settings(scheme: str, env: dict[str, str]) -> dict[str, Any]:
    """What obstore must be told beyond the variables that it reads itself."""
    found: dict[str, Any] = {}
    keyed = any(env.get(name) for name in _KEY_VARIABLES[scheme])
    if scheme == "s3" and not keyed and (provider := _aws_profile()):
        found["credential_provider"], keyed = provider, True
    if scheme == "gs":
        keyed |= Path("~/.config/gcloud/application_default_credentials.json").expanduser().exists()
    if not keyed and env.get("PULMO_CLOUD_IDENTITY") != "1":
        found["skip_signature"] = True
    return found


def _aws_profile() -> Any:
    """Credentials from `aws configure` or `aws sso login`, which obstore does not read itself."""
    import boto3
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    core = botocore.session.get_session()
    for metadata_source in ("iam-role", "container-role"):
        core.get_component("credential_provider").remove(metadata_source)
    session = boto3.Session(botocore_session=core)
    return Boto3CredentialProvider(session) if session.get_credentials() else None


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
        if isinstance(error, GenericError) and "Error performing" not in text and "HTTP error" not in text:
            raise InputError(f"{url}: {text}") from error
        raise OutageError(f"{url}: storage failed ({text}). Finished work is kept; run again to resume.") from error
