"""Most of a small server's memory is imported libraries, so what it does not need must stay out."""

import re

from support.versions import times

UNNEEDED = {
    "click",
    "fastapi_offline",
    "grpc",
    "httpx",
    "multiprocessing",
    "obstore",
    "opentelemetry.sdk",
    "prometheus_client",
    "pydantic.v1",
    "pydantic_settings",
    "rich",
}


def test_ordinary_use_imports_no_unneeded_library(start_server):
    # With this, the server, the fork server and the workers all log each module that they load.
    server = start_server(env={"PYTHONVERBOSE": "1"})
    for factor in (2, 3):
        server.upload("m", times(factor), max_queue=8)
        server.infer("m", {"x": [[1, 2]]})
    for path in ("/metrics", "/models", "/models/m", "/models/m/timings", "/v2/models/m", "/openapi.json"):
        assert server.http.get(path).status_code == 200
    assert server.http.delete("/models/m").is_success
    imported = set(re.findall(r"import '([\w.]+)' #", server.log))
    assert {"fastapi", "onnxruntime"} <= imported
    assert not UNNEEDED & imported
