"""Servers that share nothing but a store."""

from concurrent.futures import ThreadPoolExecutor

from support.minio import Minio
from support.servers import wait_for
from support.versions import ask, times, times_with_data, traffic


def test_replicas_follow_each_other(start_server, place):
    with ThreadPoolExecutor(2) as pool:
        a, b = pool.map(lambda _: start_server("--store", place.location, env=place.env), range(2))

    files = times_with_data(10, "weights/k.bin")
    a.http.put("/models/m", files=[("files", item) for item in files.items()]).raise_for_status()
    assert ask(b, "m") == (1, 10)  # at once, without waiting for a poll
    with traffic(b, "m", callers=2) as answers:
        a.upload("m", times(20))
        assert ask(b, "m/versions/2") == (2, 20)
        wait_for(lambda: ask(b, "m") == (2, 20))
        a.http.patch("/models/m/settings", json={"default_version": 1, "max_queue": 7}).raise_for_status()
        wait_for(lambda: ask(b, "m") == (1, 10))
        assert b.describe("m")["settings"]["max_queue"] == 7
    assert answers <= {(1, 10), (2, 20)}

    with ThreadPoolExecutor(4) as pool:
        uploads = pool.map(lambda to, k: (to.upload("m", times(k))["version"], k), [a, b] * 2, [3, 4, 5, 6])
        factors = dict(uploads)
    assert sorted(factors) == [3, 4, 5, 6]
    wait_for(lambda: ask(a, "m") == ask(b, "m") == (6, factors[6]))

    b.http.delete("/models/m").raise_for_status()
    wait_for(lambda: ask(a, "m") == 404)
    wait_for(lambda: a.workers() == b.workers() == [])


def test_loaded_models_serve_through_an_outage(start_server, tmp_path):
    with Minio(tmp_path / "minio") as minio:
        server = start_server("--store", minio.url, env=minio.env)
        server.upload("m", times(10))
        minio.stop()
        for reply in (
            server.http.put("/models/m", content=times(20).SerializeToString()),
            server.http.patch("/models/m/settings", json={"max_queue": 7}),
            server.http.delete("/models/m"),
        ):
            assert (reply.status_code, reply.json()["code"]) == (503, "store_unavailable")
            assert "Retry-After" in reply.headers
        assert ask(server, "m") == (1, 10)
        assert server.describe("m")["versions"] == [1]
        assert server.http.get("/v2/health/ready").status_code == 200

        server.workers()[0].kill()
        wait_for(lambda: ask(server, "m") == (1, 10))  # from the cache
        minio.start()
        assert server.upload("m", times(20))["version"] == 2
