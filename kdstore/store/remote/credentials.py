"""Credentials for S3, Google Cloud Storage and Azure: from options, or from each vendor's own library.

Each function returns a provider: a callable with the results of obstore's `credential_provider`. The
libraries are pure Python and start no thread, so they work in a forked child.
"""

import inspect
import json
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from .options import OptionError, get_flag
from .transport import Transport

type Credential = Mapping[str, Any]
type Provider = Callable[[], Credential | Awaitable[Credential]]

_REFRESH_MARGIN_SECONDS = 300
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_AZURE_SCOPE = "https://storage.azure.com/.default"
_AZURE_REQUIRED_OPTIONS = {  # by `credential_type`, in order of precedence
    "bearer_token": ("token",),
    "access_key": ("account_key",),
    "workload_identity": ("client_id", "tenant_id", "federated_token_file"),
    "client_secret": ("client_id", "tenant_id", "client_secret"),
    "sas_token": ("sas_key",),
    "azure_cli": (),
    "managed_identity": (),
}


class CredentialError(Exception):
    """A provider failed. The message has only the type of its exception, which may quote a secret."""


class CredentialCache:
    """Calls a provider once for all threads, and again shortly before its credential expires."""

    def __init__(self, provider: Provider) -> None:
        self._provider, self._lock = provider, threading.Lock()
        self._credential: Credential = {}
        self._refresh_time = -math.inf

    def get_credential(self) -> Credential:
        with self._lock:
            if time.time() >= self._refresh_time:
                try:
                    self._refresh_credential()
                except Exception as error:
                    raise CredentialError(type(error).__name__) from None
            return self._credential

    def _refresh_credential(self) -> None:
        credential: Any = self._provider()
        if inspect.iscoroutine(credential):
            import asyncio

            credential = asyncio.run(credential)
        expiry_time = expires_at.timestamp() if (expires_at := credential.get("expires_at")) else math.inf
        margin = min(_REFRESH_MARGIN_SECONDS, (expiry_time - time.time()) / 2)
        self._credential, self._refresh_time = credential, expiry_time - margin


def create_s3_provider(options: Mapping[str, Any]) -> Provider:
    if ("access_key_id" in options) != ("secret_access_key" in options):
        raise OptionError("access_key_id and secret_access_key must be given together")
    if "access_key_id" in options:
        return lambda: {**options, "token": options.get("session_token")}
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session()
    if endpoint := options.get("metadata_endpoint"):
        session.set_config_variable("ec2_metadata_service_endpoint", endpoint)

    def fetch_credential() -> Credential:
        if (credentials := session.get_credentials()) is None:
            raise botocore.exceptions.NoCredentialsError
        frozen = credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + timedelta(minutes=1),  # botocore caches and refreshes it
        }

    return fetch_credential


def read_service_account(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a Google service account's key, or {} if `options` has none."""
    try:
        if key := options.get("service_account_key"):
            return json.loads(key)
        return json.loads(Path(path).read_bytes()) if (path := options.get("service_account")) else {}
    except OSError, ValueError:
        raise OptionError("service_account must name a JSON file, and service_account_key be JSON") from None


def create_gcs_provider(options: Mapping[str, Any], transport: Transport) -> Provider:
    if "bearer_token" in options:
        return lambda: {"token": options["bearer_token"]}
    import google.auth
    from google.auth.transport.urllib3 import Request
    from google.oauth2 import credentials as user_account
    from google.oauth2 import service_account

    def load_credentials(request: Request) -> Any:
        key, path = read_service_account(options), options.get("application_credentials")
        if not key and path and path != os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            key = json.loads(Path(path).read_bytes())
        if not key:
            return google.auth.default(_GOOGLE_SCOPES, request)[0]
        if key.get("type") == "authorized_user":
            return user_account.Credentials.from_authorized_user_info(key)
        key = {"token_uri": "https://oauth2.googleapis.com/token"} | key
        return service_account.Credentials.from_service_account_info(key, scopes=_GOOGLE_SCOPES)

    def fetch_credential() -> Credential:
        credentials = load_credentials(request := Request(transport))
        if isinstance(credentials, service_account.Credentials):  # it can sign its own token, with no request
            credentials = credentials.with_always_use_jwt_access(True)
        credentials.refresh(request)
        expires_at = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
        return {"token": credentials.token, "expires_at": expires_at}

    return fetch_credential


def create_azure_provider(options: Mapping[str, Any]) -> Provider:
    usable_types = [name for name, keys in _AZURE_REQUIRED_OPTIONS.items() if options.keys() >= set(keys)]
    if (credential_type := options.get("credential_type", "auto")) == "auto":
        is_cli_allowed = get_flag(options, "use_azure_cli")
        credential_type = next(name for name in usable_types if name != "azure_cli" or is_cli_allowed)
    if credential_type not in usable_types:
        raise OptionError(f"with these options, credential_type must be one of {', '.join(usable_types)}")
    match credential_type:
        case "bearer_token":
            return lambda: {"token": options["token"]}
        case "access_key":
            return lambda: {"access_key": options["account_key"]}
        case "sas_token":
            return lambda: {"sas_token": options["sas_key"]}
    identity = _create_azure_identity(credential_type, options)

    def fetch_credential() -> Credential:
        token = identity.get_token(_AZURE_SCOPE)
        return {"token": token.token, "expires_at": datetime.fromtimestamp(token.expires_on, UTC)}

    return fetch_credential


def _create_azure_identity(credential_type: str, options: Mapping[str, Any]) -> Any:
    from azure import identity

    arguments = {
        "tenant_id": options.get("tenant_id", ""),
        "client_id": options.get("client_id", ""),
        "authority": options.get("authority_host"),
    }
    match credential_type:
        case "workload_identity":
            token_path = options["federated_token_file"]
            return identity.WorkloadIdentityCredential(token_file_path=token_path, **arguments)
        case "client_secret":
            return identity.ClientSecretCredential(client_secret=options["client_secret"], **arguments)
        case "azure_cli":
            return identity.AzureCliCredential()
    names = {"client_id": "client_id", "object_id": "object_id", "msi_resource_id": "resource_id"}
    selectors = [{name: options[key]} for key, name in names.items() if key in options]
    return identity.ManagedIdentityCredential(identity_config=selectors[-1] if selectors else None)
