"""Named tokens. The routes come from the server's own table, so that a new one is tried too."""

import json
import re
from hashlib import sha256

import pytest

from opserve import BadRequest
from opserve.http.app import ROUTERS
from opserve.http.tokens import TokenFile
from support.servers import Server, run_cli, wait_for
from support.specs import spec
from support.versions import times

SECRET = "secret-plans"
ROW = {"inputs": {"x": [[1, 2]]}}
INFERENCE = [
    f"{prefix}/models/{{name}}{version}{verb}"
    for prefix, verb in (("", "/infer"), ("/v2", "/infer"), ("/v1", ":predict"))
    for version in ("", "/versions/{version}")
]
ROUTES = sorted(
    {(method, route.path) for router in ROUTERS for route in router.routes for method in route.methods}
    | {("POST", path) for path in INFERENCE}
)
OPEN = re.compile(r"/|/v2/health/.*|/ui.*|/docs|.*/ready|/v1/models/\{name\}")


def entry(name, role="admin", models=None, token=None):
    digest = sha256((token or name).encode()).hexdigest()
    patterns = "" if models is None else f"models = {json.dumps(models)}\n"
    return f'[[token]]\nname = "{name}"\nsha256 = "{digest}"\nrole = "{role}"\n{patterns}'


def bearing(token):
    return {"authorization": f"Bearer {token}"} if token else {}


def call(server, token, method, template, name, **options):
    path = template.format_map({"name": name, "version": 1, "path": "model.onnx", "rest": "status"})
    return server.http.request(method, path, headers=bearing(token), **{"json": ROW, **options})


def plain(path):
    return path.replace(":path}", "}")


@pytest.fixture(scope="module", params=["true", "false"], ids=["direct", "asgi"])
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    tokens = [
        entry("root"),
        entry("search", models=["search-*"]),
        entry("app", "infer"),
        entry("none", models=[]),
    ]
    (folder / "tokens.toml").write_text("\n".join(tokens))
    variables = {
        "OPSERVE_DIRECT_INFERENCE": request.param,
        "OPSERVE_ADMIN_TOKEN": "boss",
        "OPSERVE_API_TOKEN": "api",
    }
    with Server(folder, "--tokens", "tokens.toml", "--log-format", "json", env=variables) as server:
        for name in (SECRET, "search-a"):
            call(
                server, "root", "PUT", "/models/{name}", name, content=times(2).SerializeToString(), json=None
            ).raise_for_status()
            call(server, "root", "POST", INFERENCE[0], name).raise_for_status()
        yield server


@pytest.mark.parametrize("token", ["search", "none"])
def test_no_route_shows_or_touches_another_teams_model(shared, token):
    for method, path in ROUTES:
        reply = call(shared, token, method, plain(path), SECRET)
        if "{name" not in path:
            assert SECRET not in reply.text, path
            continue
        absent = call(shared, token, method, plain(path), "made-up-name")
        assert reply.status_code in (403, 404), path
        assert (reply.status_code, reply.text) == (
            absent.status_code,
            absent.text.replace("made-up-name", SECRET),
        ), path
    events = call(shared, "root", "GET", "/models/{name}/history", SECRET).json()["events"]
    assert (len(events), call(shared, "root", "POST", INFERENCE[0], SECRET).status_code) == (1, 200)


@pytest.mark.parametrize("token", [None, "wrong", sha256(b"root").hexdigest()])
def test_every_route_that_can_be_guarded_needs_a_token_on_loopback_too(shared, token):
    for method, path in ROUTES:
        assert (call(shared, token, method, plain(path), "search-a").status_code == 401) != bool(
            OPEN.fullmatch(path)
        ), path


def test_a_team_sees_its_own_models_in_every_list(shared):
    lists = ["/models", "/v1/models", "/v2/models", "/v2/models/stats", "/metrics"]
    for method, path in [*(("GET", path) for path in lists), ("POST", "/v2/repository/index")]:
        assert "search-a" in call(shared, "search", method, path, "").text
        assert SECRET in call(shared, "root", method, path, "").text
    assert "opserve_models" not in call(shared, "search", "GET", "/metrics", "").text


@pytest.mark.parametrize(("method", "path"), [("POST", "/build"), ("PUT", "/models/search-b/spec")])
def test_a_spec_cannot_inline_another_teams_model(shared, method, path):
    def send(name):
        inlining = spec({"model": name, "inputs": {"x": "x"}, "outputs": {"y": "y"}})
        return call(shared, "search", method, path, "", json=inlining)

    assert send("search-a").is_success
    assert (send(SECRET).status_code, send(SECRET).text) == (
        422,
        send("search-z").text.replace("search-z", SECRET),
    )


def test_a_collision_does_not_give_another_teams_name(shared):
    body = {"content": times(2).SerializeToString(), "json": None}
    call(shared, "root", "PUT", "/models/{name}", "SEARCH-taken", **body).raise_for_status()
    reply = call(shared, "search", "PUT", "/models/{name}", "search-taken", **body)
    assert (reply.status_code, "SEARCH" in reply.text) == (409, False)


def test_roles(shared):
    def statuses(method, path, **options):
        tokens = ("app", "api", "search", "boss")
        return [call(shared, token, method, path, "search-a", **options).status_code for token in tokens]

    assert statuses("POST", INFERENCE[0]) == [200] * 4
    assert statuses("GET", "/models/{name}/onnx") == [403, 401, 200, 200]
    assert statuses("PATCH", "/models/{name}/settings", json={}) == [403, 401, 200, 200]
    assert statuses("POST", "/ops/reload") == [403, 401, 403, 200]


def test_the_history_names_each_caller(shared):
    def change(token, method, path, **options):
        call(shared, token, method, f"/models/{{name}}{path}", "search-h", **options).raise_for_status()

    for factor, token in ((1, "search"), (2, "boss")):
        change(token, "PUT", "", content=times(factor).SerializeToString(), json=None, params={"note": token})
    change("root", "PATCH", "/settings", json={"default_version": 1, "pinned": True})
    change("search", "DELETE", "/versions/2")
    change("root", "DELETE", "")
    events = call(shared, "app", "GET", "/models/{name}/history", "search-h").json()["events"]
    assert [(e["action"], e["version"], e["changes"], e["caller"]) for e in events] == [
        ("delete", None, {}, "root"),
        ("delete", 2, {}, "search"),
        ("activate", 1, {"default_version": 1}, "root"),
        ("settings", None, {"pinned": True}, "root"),
        ("upload", 2, {"default_version": 2}, "OPSERVE_ADMIN_TOKEN"),
        ("upload", 1, {"default_version": 1}, "search"),
    ]
    assert [event["time"] for event in events] == sorted((event["time"] for event in events), reverse=True)


def test_a_reply_names_its_version_and_a_failure_is_logged_in_full(shared):
    bodies = [
        ROW,
        {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]},
        {"instances": [[1, 2]]},
    ]
    for path, body in zip(INFERENCE[::2], bodies, strict=True):
        reply = call(shared, "app", "POST", path, "search-a", json=body)
        assert (reply.status_code, reply.headers["x-model-version"]) == (200, "1")

    def logged(reply):
        request_id = reply.headers["x-request-id"]
        line = json.loads(wait_for(lambda: re.search(f'.*"{request_id}".*', shared.log))[0])
        return [line.get(key) for key in ("code", "model", "version", "caller", "address")]

    failed = call(shared, "app", "POST", INFERENCE[0], "search-a", json={"inputs": {"x": [[1]]}})
    assert failed.headers["x-model-version"] == "1"
    assert logged(failed) == ["invalid_shape", "search-a", 1, "app", "127.0.0.1"]
    refused = call(shared, "app", "DELETE", "/models/{name}/versions/{version}", "search-a")
    assert logged(refused) == ["wrong_role", "search-a", 1, "app", "127.0.0.1"]
    assert logged(call(shared, "wrong", "POST", INFERENCE[0], "a")) == [
        "unauthorized",
        "a",
        None,
        None,
        "127.0.0.1",
    ]


def test_a_token_is_rotated_without_a_restart(start_server, tmp_path):
    (file := tmp_path / "tokens.toml").write_text(entry("team", token="old"))
    server = start_server("--tokens", file)

    def accepted():
        return [
            token for token in ("old", new) if server.http.get("/models", headers=bearing(token)).is_success
        ]

    made = run_cli("token", 'the "team"', "--models", "a*, b*")
    new = made.stderr.split()[-1]
    assert new not in made.stdout
    file.write_text(file.read_text() + made.stdout)
    wait_for(lambda: accepted() == ["old", new])
    file.write_text("[[token")
    wait_for(lambda: "is not valid TOML" in server.log)
    assert accepted() == ["old", new]
    file.write_bytes(made.stdout.replace("\n", "\r\n").encode("utf-8-sig"))
    wait_for(lambda: accepted() == [new])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cannot be read"),
        (entry("a").encode("utf-16"), "is not UTF-8"),
        (entry("a") + 'model = ["a"]', "'model' of token 1"),
        (entry("a") + 'models = "a*"', "'models' of token 1"),
        (entry("a", "boss"), "'admin' or 'infer'"),
        (entry("a") + entry("b", token="a"), "gives 'b' the hash of 'a'"),
        (re.sub('sha256 = ".*"', 'sha256 = "the-token-itself"', entry("a")), "64 hex digits"),
        (entry("a").replace("[[token]]", "[token]"), "start each entry with [[token]]"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, content, said):
    if content:
        (tmp_path / "tokens.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(BadRequest, match=re.escape(said)) as raised:
        TokenFile(tmp_path / "tokens.toml")
    assert "the-token-itself" not in raised.value.message


def test_a_server_does_not_start_without_its_file(tmp_path):
    result = run_cli("serve", "--port", 0, "--tokens", "absent.toml", cwd=tmp_path, timeout=60)
    assert (result.returncode, "absent.toml cannot be read" in result.stderr) == (1, True)


def test_a_team_cannot_optimise_into_another_teams_name(shared):
    reply = call(shared, "search", "POST", "/models/{name}/optimize", "search-a", json={"into": SECRET})
    assert (reply.status_code, reply.json()["code"]) == (403, "other_models")
