"""Turns a file's name into the URL and headers of a request, for plain HTTP and for each object store."""

import base64
import email.utils
import hashlib
import hmac
import os
from collections.abc import Callable
from typing import Protocol
from urllib.parse import quote, urlencode, urlsplit

from . import credentials
from .credentials import CredentialCache, Provider
from .options import OptionError, Options, get_flag
from .transport import Transport, encode_basic_auth

type Headers = dict[str, str]  # with lowercase names

# Azure's emulator has one account, whose key Microsoft publishes.
_AZURITE_DEFAULTS = {
    "account_name": "devstoreaccount1",
    "account_key": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==",
}
_AZURE_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type", "date"),
    *("if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)


class Endpoint(Protocol):
    url: str  # of the index, with no credentials and no final slash

    def authorize_request(self, url: str, headers: Headers) -> tuple[str, Headers]:
        """Return the `url` and `headers` of a GET request with credentials added."""


def create_endpoint(url: str, options: Options, transport: Transport) -> Endpoint:
    if options.service == "http":
        return _HttpEndpoint(url)
    authority, _, key = url.partition("://")[2].partition("/")
    if not authority or ":" in authority or ("@" in authority and options.service != "azure"):
        raise OptionError("the URL must be scheme://bucket/key, with any credentials in storage_options")
    bucket = authority.partition("@")[0]
    for name in ("bucket", "container_name"):
        if options.store.get(name, bucket) != bucket:
            raise OptionError(f"{name} in storage_options differs from the one in the URL")
    key = "/".join(filter(None, (options.store.get("prefix", "").strip("/"), key.strip("/"))))
    if {".", ".."}.intersection(key.split("/")):
        raise OptionError("the key must not have a '.' or '..' segment")
    path, options = quote(f"/{key}".rstrip("/")), options.add_environment()
    if options.service == "s3":
        return _S3Endpoint(bucket, path, options)
    if options.service == "gcs":
        return _GcsEndpoint(bucket, path, options, transport)
    return _AzureEndpoint(authority, path, options)


def _create_cache(options: Options, create_provider: Callable[[], Provider]) -> CredentialCache | None:
    if get_flag(options.store, "skip_signature"):
        return None
    return CredentialCache(options.credential_provider or create_provider())


def _hash_key(algorithm: str, base64_key: str) -> str:
    digest = hashlib.new(algorithm, base64.b64decode(base64_key), usedforsecurity=False).digest()
    return base64.b64encode(digest).decode()


class _HttpEndpoint:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        userinfo, _, host = parts.netloc.rpartition("@")
        self.url, self._query = f"{parts.scheme}://{host}{parts.path.rstrip('/')}", parts.query
        self._headers = {"authorization": encode_basic_auth(userinfo)} if userinfo else {}

    def authorize_request(self, url: str, headers: Headers) -> tuple[str, Headers]:
        return f"{url}?{self._query}" if self._query else url, self._headers | headers


class _S3Endpoint:
    def __init__(self, bucket: str, path: str, options: Options) -> None:
        store = options.store
        self._region = store.get("region") or store.get("default_region") or "us-east-1"
        is_virtual_hosted = get_flag(store, "virtual_hosted_style_request")
        host = f"{f'{bucket}.' if is_virtual_hosted else ''}s3.{self._region}.amazonaws.com"
        endpoint = store.get("endpoint", f"https://{host}").rstrip("/")
        self.url = f"{endpoint}{path}" if is_virtual_hosted else f"{endpoint}/{bucket}{path}"
        self._headers = {"x-amz-request-payer": "requester"} if get_flag(store, "request_payer") else {}
        if key := store.get("sse_customer_key_base64"):
            values = {"algorithm": "AES256", "key": key, "key-md5": _hash_key("md5", key)}
            self._headers |= {f"x-amz-server-side-encryption-customer-{name}": values[name] for name in values}
        self._cache = _create_cache(options, lambda: credentials.create_s3_provider(store))

    def authorize_request(self, url: str, headers: Headers) -> tuple[str, Headers]:
        if self._cache is None:
            return url, self._headers | headers
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import ReadOnlyCredentials

        credential = self._cache.get_credential()
        keys = credential["access_key_id"], credential["secret_access_key"], credential.get("token")
        request = AWSRequest("GET", url, self._headers | headers)
        S3SigV4Auth(ReadOnlyCredentials(*keys), "s3", self._region).add_auth(request)
        return url, {name.lower(): value for name, value in request.headers.items()}


class _GcsEndpoint:
    def __init__(self, bucket: str, path: str, options: Options, transport: Transport) -> None:
        store, account = options.store, credentials.read_service_account(options.store)
        base_url = store.get("base_url") or account.get("gcs_base_url") or "https://storage.googleapis.com"
        self.url = f"{base_url.rstrip('/')}/{bucket}{path}"
        self._cache = None
        if options.credential_provider or not account.get("disable_oauth"):
            self._cache = _create_cache(options, lambda: credentials.create_gcs_provider(store, transport))

    def authorize_request(self, url: str, headers: Headers) -> tuple[str, Headers]:
        if self._cache is None:
            return url, headers
        return url, headers | {"authorization": f"Bearer {self._cache.get_credential()['token']}"}


class _AzureEndpoint:
    def __init__(self, authority: str, path: str, options: Options) -> None:
        store, (container, _, host) = options.store, authority.partition("@")
        if host:  # as in abfss://container@account.dfs.core.windows.net
            account, _, domain = host.partition(".")
            if domain.partition(".")[2] not in ("core.windows.net", "fabric.microsoft.com"):
                raise OptionError("the host must end with core.windows.net or fabric.microsoft.com")
            store = store | {"account_name": account, "use_fabric_endpoint": "fabric" in domain}
        if get_flag(store, "use_emulator"):
            store = _AZURITE_DEFAULTS | store
            emulator_url = os.environ.get("AZURITE_BLOB_STORAGE_URL", "http://127.0.0.1:10000").rstrip("/")
            store.setdefault("endpoint", f"{emulator_url}/{store['account_name']}")
        if "account_name" not in store:
            raise OptionError("account_name is required, in storage_options or as AZURE_STORAGE_ACCOUNT_NAME")
        self._account = store["account_name"]
        domain = "fabric.microsoft.com" if get_flag(store, "use_fabric_endpoint") else "core.windows.net"
        endpoint = store.get("endpoint", f"https://{self._account}.blob.{domain}").rstrip("/")
        self.url, self._headers = f"{endpoint}/{container}{path}", {"x-ms-version": "2023-11-03"}
        if key := store.get("encryption_key"):
            values = {"algorithm": "AES256", "key": key, "key-sha256": _hash_key("sha256", key)}
            self._headers |= {f"x-ms-encryption-{name}": value for name, value in values.items()}
        self._cache = _create_cache(options, lambda: credentials.create_azure_provider(store))

    def authorize_request(self, url: str, headers: Headers) -> tuple[str, Headers]:
        headers = self._headers | {"date": email.utils.formatdate(usegmt=True)} | headers
        if self._cache is None:
            return url, headers
        credential = self._cache.get_credential()
        if sas_token := credential.get("sas_token"):
            query = sas_token.lstrip("?") if isinstance(sas_token, str) else urlencode(sas_token)
            return f"{url}?{query}", headers
        if key := credential.get("access_key"):
            return url, headers | {"authorization": sign_azure_request(self._account, key, url, headers)}
        return url, headers | {"authorization": f"Bearer {credential['token']}"}


def sign_azure_request(account: str, base64_key: str, url: str, headers: Headers) -> str:
    """Return the Shared Key authorization of a GET request whose URL has no query."""
    lines = [
        "GET",
        *(headers.get(name, "") for name in _AZURE_SIGNED_HEADERS),
        *(f"{name}:{value}" for name, value in sorted(headers.items()) if name.startswith("x-ms-")),
        f"/{account}{urlsplit(url).path}",
    ]
    signature = hmac.digest(base64.b64decode(base64_key), "\n".join(lines).encode(), "sha256")
    return f"SharedKey {account}:{base64.b64encode(signature).decode()}"
