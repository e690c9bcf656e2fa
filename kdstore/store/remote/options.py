"""Parses `storage_options`, which have the names that obstore gives them, and tells which are secret."""

import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from ...runtime.paths import redact_url


class _Schema(NamedTuple):
    """Option names, separated by spaces. Each is followed by its aliases, separated by `|`."""

    public: str = ""
    secret: str = ""
    write_only: str = ""  # accepted, since they cannot affect a read
    prefixes: tuple[str, ...] = ()  # optional before an option; required before an environment variable

    def resolve_name(self, key: str) -> str | None:
        spellings = {key.lower().removeprefix(prefix) for prefix in ("", *self.prefixes)}
        aliases = (entry.split("|") for entry in f"{self.public} {self.secret} {self.write_only}".split())
        return next((names[0] for names in aliases if spellings.intersection(names)), None)

    def parse_options(self, options: Mapping[str, Any], argument_name: str) -> dict[str, Any]:
        if not isinstance(options, Mapping):
            raise OptionError(f"{argument_name} must be a dict, not {type(options).__name__}")
        parsed = {}
        for key, value in options.items():
            if (name := self.resolve_name(str(key))) is None:
                supported = sorted(entry.split("|")[0] for entry in f"{self.public} {self.secret}".split())
                hint = f"; the supported options are {', '.join(supported)}" if supported else ""
                raise OptionError(f"{key!r} is not an option in {argument_name} for this scheme{hint}")
            if value is not None:
                parsed[name] = value
        return parsed

    def read_environment(self) -> dict[str, str]:
        # Sorted, so that AWS_ENDPOINT_URL_S3 overrides AWS_ENDPOINT_URL.
        variables = sorted(item for item in os.environ.items() if item[0].lower().startswith(self.prefixes))
        return {name: value for key, value in variables if value and (name := self.resolve_name(key))}

    def remove_secrets(self, options: Mapping[str, Any]) -> dict[str, Any]:
        public_names = {entry.split("|")[0] for entry in f"{self.public} {self.write_only}".split()}
        return {
            name: _redact_url(value) if name in _URL_OPTIONS else value
            for name, value in options.items()
            if name in public_names
        }


_URL_OPTIONS = ("endpoint", "base_url", "metadata_endpoint", "proxy_url")
_STORE_SCHEMAS = {
    "http": _Schema(),
    "s3": _Schema(
        "bucket|bucket_name prefix region default_region endpoint|endpoint_url|endpoint_url_s3 "
        "skip_signature virtual_hosted_style_request request_payer metadata_endpoint",
        "access_key_id secret_access_key session_token|token sse_customer_key_base64",
        "checksum_algorithm conditional_put copy_if_not_exists disable_tagging disable_bulk_delete "
        "unsigned_payload server_side_encryption sse_kms_key_id sse_bucket_key_enabled",
        ("aws_",),
    ),
    "gcs": _Schema(
        "bucket|bucket_name prefix base_url skip_signature service_account|service_account_path "
        "application_credentials",
        "service_account_key bearer_token",
        prefixes=("google_",),
    ),
    "azure": _Schema(
        "container_name prefix account_name endpoint skip_signature use_emulator use_fabric_endpoint "
        "use_azure_cli credential_type client_id tenant_id|authority_id authority_host federated_token_file "
        "object_id msi_resource_id",
        "account_key|access_key|master_key sas_key|sas_token token|bearer_token client_secret encryption_key",
        "disable_tagging",
        ("azure_", "azure_storage_"),
    ),
}
_CLIENT_SCHEMA = _Schema(
    "allow_http allow_invalid_certificates root_certificate connect_timeout read_timeout timeout user_agent "
    "http1_only proxy_url proxy_ca_certificate proxy_excludes",
    "default_headers",
    "default_content_type",
)
_RETRY_SCHEMA, _BACKOFF_SCHEMA = (
    _Schema("max_retries retry_timeout backoff"),
    _Schema("init_backoff max_backoff base"),
)
_SERVICE_SCHEMES = {"http": "http https", "s3": "s3 s3a", "gcs": "gs", "azure": "az abfs abfss adl azure"}
_UNIT_SECONDS = {
    unit: seconds
    for units, seconds in (
        ("ns nsec", 1e-9),
        ("us usec", 1e-6),
        ("ms msec", 1e-3),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for unit in units.split()
}


class OptionError(ValueError):
    """An invalid URL or option. The message names the option, and never its value."""


class Options(NamedTuple):
    """`storage_options`, by canonical name."""

    service: str
    store: dict[str, Any]
    client: dict[str, Any]
    retry: dict[str, Any]  # with the keys of its `backoff`
    credential_provider: Callable[[], Any] | None

    def add_environment(self) -> Options:
        """Return a copy in which variables such as `AWS_REGION` supply the options that were not passed."""
        schema = _STORE_SCHEMAS[self.service]
        client_schema = _CLIENT_SCHEMA._replace(prefixes=schema.prefixes)
        store = {name: value for name, value in schema.read_environment().items() if name != "prefix"}
        return self._replace(store=store | self.store, client=client_schema.read_environment() | self.client)


def parse_options(url: str, storage_options: Mapping[str, Any]) -> Options:
    scheme = url.partition("://")[0].lower()
    service = next((name for name, schemes in _SERVICE_SCHEMES.items() if scheme in schemes.split()), None)
    if service is None:
        raise OptionError(f"the scheme must be one of {', '.join(' '.join(_SERVICE_SCHEMES.values()).split())}")
    schema, remaining = _STORE_SCHEMAS[service], dict(storage_options)
    client = _CLIENT_SCHEMA.parse_options(remaining.pop("client_options", None) or {}, "client_options")
    retry = _RETRY_SCHEMA.parse_options(remaining.pop("retry_config", None) or {}, "retry_config")
    retry |= _BACKOFF_SCHEMA.parse_options(retry.pop("backoff", {}), "backoff")
    provider = None if service == "http" else remaining.pop("credential_provider", None)
    store = (
        schema.parse_options(getattr(provider, "config", None) or {}, "credential_provider.config")
        | ({"prefix": prefix} if (prefix := getattr(provider, "prefix", None)) else {})
        | schema.parse_options(remaining.pop("config", None) or {}, "config")
        | schema.parse_options(remaining, "storage_options")
    )
    return Options(service, store, client, retry, provider)


def remove_secrets(url: str, storage_options: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]] | None:
    """Return `url` and `storage_options` without their secrets, or None if they have none."""
    service, store, client, _, provider = parse_options(url, storage_options)
    # In a bucket's URL, `?` and `#` are part of the key, and `@` follows an Azure container's name.
    public_url = redact_url(url) if service == "http" else url
    public_store = _STORE_SCHEMAS[service].remove_secrets(store)
    public_client = _CLIENT_SCHEMA.remove_secrets(client)
    if (public_url, public_store, public_client, None) == (url, store, client, provider):
        return None
    retry_config = storage_options.get("retry_config")
    return public_url, public_store | {"client_options": public_client, "retry_config": retry_config}


def _redact_url(url: str) -> str:
    return redact_url(url) if "://" in url else url.rpartition("@")[2]


def get_flag(options: Mapping[str, Any], name: str, default: bool = False) -> bool:
    text = str(options.get(name, default)).lower()
    if text not in ("true", "1", "on", "yes", "y", "requester", "false", "0", "off", "no", "n"):
        raise OptionError(f"{name} must be True or False")
    return text not in ("false", "0", "off", "no", "n")


def get_seconds(options: Mapping[str, Any], name: str, default: float) -> float:
    """Return a duration that is a timedelta, a number of seconds, or text such as "1min 30s"."""
    if (value := options.get(name)) is None:
        return default
    if isinstance(value, str):
        terms = re.findall(r"(\d+(?:\.\d+)?)\s*([a-z]+)|\S", value)
        if all(unit in _UNIT_SECONDS for _, unit in terms):
            value = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in terms)
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        raise OptionError(f"{name} must be a timedelta, a number of seconds, or a duration such as '10s'")
    return seconds
