"""Against moto's S3 server on 127.0.0.1, with dummy keys and no look-up of instance metadata."""

import os
import pickle
from datetime import timedelta

import numpy as np
import obstore
import pytest
from obstore.store import S3Store

import kdstore

moto_server = pytest.importorskip("moto.server")
boto3 = pytest.importorskip("boto3")
QUERIES, SECRET = [[0.5, 0.5, 0.5], [0.1, 0.9, 0.2]], "dummy-secret"


@pytest.fixture(scope="module")
def options(site):
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_METADATA_ENDPOINT", endpoint)
        patch.setenv("NO_PROXY", "127.0.0.1")
        client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="dummy", aws_secret_access_key=SECRET
        )
        client.create_bucket(Bucket="maps")
        for path in filter(os.path.isfile, site.rglob("*")):
            client.put_object(Bucket="maps", Key=f"v 1/{path.relative_to(site).as_posix()}", Body=path.read_bytes())
        yield {"endpoint": endpoint, "region": "us-east-1", "access_key_id": "dummy", "secret_access_key": SECRET}
    server.stop()


def create_store(options):
    return S3Store("maps", client_options={"allow_http": True}, **options)


@pytest.mark.parametrize("name", ["towns.h5", "fleet"])
def test_bucket_returns_the_local_results(options, site, name):
    local = kdstore.open(site / name)
    remote = kdstore.open(f"s3://maps/v 1/{name}", storage_options=options, pickle_secrets=True)
    for index in (remote, pickle.loads(pickle.dumps(remote))):
        result = index.query(QUERIES, 5)
        np.testing.assert_equal(result, local.query(QUERIES, 5))
        assert index.table(result.ids) == local.table(result.ids)
        assert SECRET not in repr(index) + str(index.describe())


def test_environment_variables_supply_options(options, monkeypatch):
    for name, value in options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    assert len(kdstore.open("s3://maps/v 1/towns.h5")) == 60_000


def test_a_presigned_url(options, site):
    index = kdstore.open(url := obstore.sign(create_store(options), "GET", "v 1/towns.h5", timedelta(hours=1)))
    np.testing.assert_equal(index.query(QUERIES, 5), kdstore.open(site / "towns.h5").query(QUERIES, 5))
    assert "Signature" in url and "Signature" not in repr(index)


def test_missing_and_replaced_objects(options, site, tmp_path):
    with pytest.raises(FileNotFoundError, match="NoSuchKey"):
        kdstore.open("s3://maps/a.h5", storage_options=options)
    with pytest.raises(PermissionError, match="403"):
        kdstore.open(f"{options['endpoint']}/maps/v%201/towns.h5")
    create_store(options).put("a.h5", (site / "towns.h5").read_bytes())
    index = kdstore.open("s3://maps/a.h5", storage_options=options)
    kdstore.build(tmp_path / "a.h5", QUERIES).close()
    create_store(options).put("a.h5", tmp_path / "a.h5")
    with pytest.raises(kdstore.StaleIndexError):
        index.query(QUERIES)


def test_invalid_option_is_named_without_its_value(options):
    with pytest.raises(ValueError, match="'secert_key' is not an option") as caught:
        kdstore.open("s3://maps/a.h5", storage_options=options | {"secert_key": SECRET})
    assert SECRET not in str(caught.value) and caught.value.__context__ is None
