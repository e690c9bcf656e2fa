"""Requests to S3, Google Cloud Storage and Azure, with dummy credentials and an endpoint on 127.0.0.1."""

import base64
import json
from datetime import UTC, datetime, timedelta
from unittest import mock

import botocore.auth
import obstore.store
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt

import kdstore
from kdstore.store.remote import endpoints

pytestmark = pytest.mark.usefixtures("clean_environment")
SECRET = "s3cr3t"
BASE64_KEY = base64.b64encode(bytes(range(32))).decode()
S3_KEYS = {"access_key_id": "dummy", "secret_access_key": SECRET}
KEY = "v 1/Å+%#?=~.h5"


@pytest.fixture
def open_bucket(empty_server):
    """Opens `KEY` in the bucket `maps`, and returns the last request."""
    (path := empty_server.directory / "maps" / KEY).parent.mkdir(parents=True)
    kdstore.build(path, [[0.0], [1.0]]).close()

    def open_index(url_prefix, **options):
        options["base_url" if url_prefix.startswith("gs") else "endpoint"] = empty_server.get_url("")
        index = kdstore.open(f"{url_prefix}/{KEY}", storage_options=options)
        assert index.query([0.9]).ids.tolist() == [1]
        return empty_server.requests[-1]

    return open_index


@pytest.mark.parametrize(
    ("url_prefix", "options"),
    [
        ("s3://maps", S3_KEYS),
        ("gs://maps", {"bearer_token": SECRET}),
        ("az://maps", {"account_name": "dummy", "account_key": BASE64_KEY}),
    ],
)
def test_skip_signature_sends_no_credentials(open_bucket, url_prefix, options):
    assert "Authorization" in open_bucket(url_prefix, **options).headers
    assert "Authorization" not in open_bucket(url_prefix, skip_signature=True, **options).headers


def test_an_s3_signature_covers_the_request_as_it_arrives(open_bucket, empty_server, caplog):
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    caplog.set_level(0)
    options = {"AWS_REGION": "eu-west-1", "token": SECRET, "request_payer": True}
    target, headers, _ = open_bucket("s3://maps", sse_customer_key_base64=BASE64_KEY, **options, **S3_KEYS)
    assert SECRET not in caplog.text
    assert (headers["x-amz-security-token"], headers["x-amz-request-payer"]) == (SECRET, "requester")
    assert headers["x-amz-server-side-encryption-customer-key"] == BASE64_KEY
    unsigned_headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
    request = AWSRequest("GET", empty_server.get_url(target[1:]), unsigned_headers)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = botocore.auth.S3SigV4Auth(Credentials("dummy", SECRET), "s3", "eu-west-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert headers["Authorization"].endswith(f"Signature={signature}")


def test_options_override_the_environment(open_bucket, monkeypatch):
    for name, value in (S3_KEYS | {"region": "eu-west-1", "user_agent": "tester"}).items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    headers = open_bucket("s3://maps", access_key_id="explicit").headers
    assert "Credential=explicit/" in headers["Authorization"] and "/eu-west-1/" in headers["Authorization"]
    assert headers["User-Agent"] == "tester"


def test_botocore_supplies_s3_keys_that_options_lack(open_bucket, tmp_path):
    profile = f"[default]\naws_access_key_id=profile\naws_secret_access_key={SECRET}\n"
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(profile)
    assert "Credential=profile/" in open_bucket("s3://maps").headers["Authorization"]


@pytest.mark.parametrize(("lifetime_hours", "is_cached"), [(1, True), (-1, False)])
def test_a_credential_provider_is_called_again_after_expiry(open_bucket, lifetime_hours, is_cached):
    expires_at = datetime.now(UTC) + timedelta(hours=lifetime_hours)
    provider = mock.Mock(["config"], config={"region": "eu-west-1"}, return_value=S3_KEYS | {"expires_at": expires_at})
    assert "/eu-west-1/" in open_bucket("s3://maps", credential_provider=provider).headers["Authorization"]
    assert (provider.call_count == 1) == is_cached


def test_a_failing_credential_provider_is_not_quoted(open_bucket):
    with pytest.raises(PermissionError, match=r"no credentials were found \(KeyError\)") as caught:
        open_bucket("s3://maps", credential_provider=lambda: {}[SECRET])
    assert SECRET not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize("url_prefix", ["gs://maps", "abfss://maps@dummy.dfs.core.windows.net"])
def test_a_bearer_token_is_sent_as_a_header(open_bucket, url_prefix):
    async def fetch_token():
        return {"token": SECRET, "expires_at": None}

    for options in ({"bearer_token": SECRET}, {"credential_provider": fetch_token}):
        assert open_bucket(url_prefix, **options).headers["Authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize("source", ["service_account", "application_credentials", "environment"])
def test_a_google_service_account_signs_its_own_token(open_bucket, empty_server, tmp_path, monkeypatch, source):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "dummy@example.invalid", "project_id": "dummy"}
    account |= {"private_key": key.decode(), "token_uri": empty_server.get_url("token")}
    (path := tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("HTTPS_PROXY", empty_server.get_url(""))  # so that no request can leave 127.0.0.1
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    headers = open_bucket("gs://maps", **({} if source == "environment" else {source: str(path)})).headers
    claims = jwt.decode(headers["Authorization"].removeprefix("Bearer "), verify=False)
    assert claims["iss"] == "dummy@example.invalid"


def test_an_azure_shared_key_signature_equals_that_of_obstore(open_bucket, empty_server):
    options = {"account_name": "dummy", "account_key": BASE64_KEY}
    open_bucket("az://maps", encryption_key=BASE64_KEY, **options)
    store = obstore.store.AzureStore(
        "maps", endpoint=empty_server.get_url(""), client_options={"allow_http": True}, **options
    )
    empty_server.extra_headers = {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT", "ETag": '"1"'}
    store.get_range(KEY, start=0, end=8)
    for target, headers, _ in empty_server.requests[-2:]:
        lowercase_headers = {name.lower(): value for name, value in headers.items()}
        lowercase_headers.pop("content-length", None)  # obstore sends 0, which is signed as empty
        signature = endpoints.sign_azure_request(
            "dummy", BASE64_KEY, empty_server.get_url(target[1:]), lowercase_headers
        )
        assert headers["Authorization"] == signature


def test_an_azure_sas_token_is_sent_as_the_query(open_bucket):
    for options in (
        {"sas_key": "?sv=1&sig=a%2Fb"},
        {"credential_provider": lambda: {"sas_token": [("sv", "1"), ("sig", "a/b")], "expires_at": None}},
    ):
        assert open_bucket("az://maps", account_name="dummy", **options).target.endswith("?sv=1&sig=a%2Fb")


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("ClientSecretCredential", {"client_id": "c", "tenant_id": "t", "client_secret": "s"}),
        ("WorkloadIdentityCredential", {"client_id": "c", "tenant_id": "t", "federated_token_file": __file__}),
        ("AzureCliCredential", {"use_azure_cli": True}),
        ("ManagedIdentityCredential", {"client_id": "c"}),
    ],
)
def test_options_select_an_azure_identity(open_bucket, monkeypatch, class_name, options):
    from azure import identity
    from azure.core.credentials import AccessToken

    for name in ("ClientSecret", "WorkloadIdentity", "AzureCli", "ManagedIdentity"):
        token = AccessToken(f"{name}Credential", 4_000_000_000)
        monkeypatch.setattr(getattr(identity, f"{name}Credential"), "get_token", mock.Mock(return_value=token))
    headers = open_bucket("az://maps", account_name="dummy", **options).headers
    assert headers["Authorization"] == f"Bearer {class_name}"


@pytest.mark.parametrize(
    ("url_prefix", "options", "message"),
    [
        ("s3://maps", S3_KEYS | {"s3_express": True}, "'s3_express' is not an option"),
        ("s3://maps", S3_KEYS | {"bucket": "other"}, "bucket in storage_options differs"),
        ("s3://maps", {"access_key_id": "dummy"}, "must be given together"),
        (f"s3://dummy:{SECRET}@maps", S3_KEYS, "credentials in storage_options"),
        ("az://maps", {"account_key": BASE64_KEY}, "account_name is required"),
    ],
)
def test_invalid_store_options_are_rejected(open_bucket, url_prefix, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        open_bucket(url_prefix, **options)
    assert SECRET not in str(caught.value)
