"""Which copies of a remote index have its secrets."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import dask.array as da
import joblib
import numpy as np
import pytest

import kdstore
import kdstore.dask
from kdstore.store.remote.location import Location

pytestmark = pytest.mark.usefixtures("clean_environment")
SECRET = "s3cr3t"


@pytest.fixture
def signed_url(server):
    server.fault = lambda target: None if target.endswith(f"?sig={SECRET}") else 403
    return server.get_url(f"towns.h5?sig={SECRET}")


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_a_pickle_has_no_secret(server, assert_matches_local, dumps):
    url = server.get_url(f"towns.h5?sig={SECRET}#{SECRET}").replace("//", f"//{SECRET}:{SECRET}@")
    client_options = {
        "default_headers": {"X-Api-Key": SECRET},
        "proxy_url": server.get_url("").replace("//", f"//ann:{SECRET}@"),
        "user_agent": "tester",
    }
    index = kdstore.open(url, storage_options={"client_options": client_options})
    for value in (index, index.where("size", ">", 5), pickle.loads(dumps(index))):
        assert SECRET.encode() not in dumps(value)
    assert_matches_local(pickle.loads(dumps(index)))
    assert server.requests[-1].headers["User-Agent"] == "tester"


@pytest.mark.parametrize(
    ("url", "public_options", "secret_names"),
    [
        ("s3://b/k?#", {"region": "r"}, "AWS_ACCESS_KEY_ID secret_access_key token sse_customer_key_base64"),
        ("gs://b/k", {"skip_signature": True}, "service_account_key google_bearer_token"),
        (
            "abfss://c@a.dfs.core.windows.net/k",
            {"client_id": "c"},
            "azure_access_key sas_token bearer_token client_secret encryption_key credential_provider",
        ),
    ],
)
def test_pickling_keeps_only_public_store_options(url, public_options, secret_names):
    for name in secret_names.split():
        options = {"config": public_options, name: SECRET}
        pickled = pickle.dumps(Location(url, options))
        assert SECRET.encode() not in pickled
        location = pickle.loads(pickled)
        assert location.url == url and location.options.items() >= public_options.items()


@pytest.mark.parametrize("status", [400, 401, 403, 404, "/fleet"])
def test_a_rejected_copy_names_pickle_secrets(server, signed_url, status):
    pickled = pickle.dumps(pickle.loads(pickle.dumps(kdstore.open(signed_url))))
    server.fault = lambda target: None if target == "/fleet" else status
    with pytest.raises(PermissionError, match="pickle_secrets=True"):
        len(pickle.loads(pickled))


def test_pickle_secrets_and_in_process_copies_keep_secrets(signed_url):
    index = kdstore.open(signed_url, pickle_secrets=True)
    assert len(pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(index))))) == 60_000
    index = kdstore.open(signed_url)
    assert len(copy.copy(index)) == len(copy.deepcopy(index)) == 60_000


def test_process_pools_receive_secrets(signed_url):
    index = kdstore.open(signed_url)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(len, index).result() == 60_000
        assert SECRET.encode() not in pool.submit(pickle.dumps, index).result()
    assert joblib.Parallel(2)([joblib.delayed(len)(index)]) == [60_000]


def test_dask_workers_need_pickle_secrets(signed_url):
    from distributed import Client

    def count_points(**options):
        queries = da.from_array(np.array([[0.7, 0.7, 0.7]]))
        return kdstore.dask.count_radius(kdstore.open(signed_url, **options), queries, 0).compute().tolist()

    assert count_points() == [1000]  # on threads, with no pickle
    with Client(n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None):
        assert count_points(pickle_secrets=True) == [1000]
        with pytest.raises(PermissionError, match="pickle_secrets=True"):
            count_points()


def test_a_released_pickle_loads(signed_url):
    class ReleasedLocation:
        def __reduce__(self):
            return Location, (signed_url, {}, None, 1 << 30, None)

    location = pickle.loads(pickle.dumps(ReleasedLocation()))
    assert len(kdstore.Index((location, kdstore.open(signed_url).build_id))) == 60_000
