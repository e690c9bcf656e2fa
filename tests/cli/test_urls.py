import os

import pytest
from static_server import StaticServer


@pytest.fixture
def server(towns, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with StaticServer(tmp_path) as server:
        yield server


def make_signed_url(server, name):
    return server.get_url(f"{name}?signature=SECRET").replace("://", "://user:SECRET@")


@pytest.mark.parametrize(
    "command",
    [
        "nearest --from stops.csv -k 2 --keep name --where population>100",
        "radius --at 0,0 -r 200km",
        "box --lo -1,0 --hi 1,2",
        "classify --at 0,0 --label country",
        "cluster -r 200km",
        "info",
        "verify",
    ],
)
def test_url_output_matches_file_output(run, server, command):
    result = run(command, make_signed_url(server, "towns.h5"))
    assert result.stdout.replace(server.get_url(""), "") == run(command, "towns.h5").stdout
    assert "SECRET" not in result.output


def test_cache_reduces_transferred_bytes(run, server):
    run("build - -o line.h5", stdin="x,y,name\n" + "".join(f"{x},0,p{x}\n" for x in range(50_000)))
    command, sent_bytes = "nearest --at 777,0 --at 33333,0 --at 0,9 -k 2 --max-distance 1 --cache cache", []
    for _ in range(2):
        server.reset()
        assert run(command, server.get_url("line.h5")).stdout == run(command, "line.h5").stdout
        sent_bytes.append(server.sent_bytes)
    assert sent_bytes[0] < os.path.getsize("line.h5") / 2
    assert sent_bytes[1] < sent_bytes[0]
    assert os.listdir("cache")


@pytest.mark.parametrize(
    "command",
    [
        "build towns.csv -o",
        "update --delete 0",
        "compact",
        "merge towns.h5 -o",
        "build -o new.h5",
        "nearest towns.h5 --from",
        "nearest towns.h5 --at 0,0 -o",
        "plot towns.h5 -o",
    ],
)
def test_unsupported_urls_are_rejected_without_a_request(run, server, command):
    stderr = run(command, make_signed_url(server, "towns.h5"), code=1).stderr
    assert ("locally" in stderr, "SECRET" in stderr, server.requests) == (True, False, [])


@pytest.mark.parametrize(("command", "code"), [("info", 1), ("info towns.h5", 2), ("box --lo 0 --hi 1 --format", 2)])
def test_errors_show_no_secrets(run, server, command, code):
    stderr = run(command, make_signed_url(server, "absent.h5"), code=code).stderr
    assert (server.get_url("absent.h5") in stderr, "SECRET" in stderr) == (True, False)
