"""Batches, tokens, limits, deadlines and shutdown are the same over gRPC as over REST."""

import hashlib
import itertools
import queue

import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2

from support.holding import FAULTY_OPS, HOLD, RAISE, answer, ask, held, metric, obedient, wait_for_queue
from support.over_grpc import one_row, refused, stub_of, value_of
from support.servers import Server, run_cli, wait_for

FLAGS = ("--ops", FAULTY_OPS, "--grpc-port", 0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("grpc"), *FLAGS, "--max-body-mb", 1) as running:
        running.upload("m", obedient(), instances=1, max_queue=4)
        yield running


@pytest.fixture(scope="module")
def stub(server):
    with stub_of(server) as connected:
        yield connected


def test_rest_and_grpc_share_a_batch_and_a_queue(server, stub):
    before = metric(server, "nv_inference_exec_count", model="m")
    with held(server, "m"):
        over_rest = [ask(server, "m", value) for value in (1, 2)]
        over_grpc = [stub.ModelInfer.future(one_row("m", value)) for value in (3, 4)]
        wait_for_queue(server, "m", 4)
        assert refused(stub.ModelInfer, one_row("m", 5))[0] == "UNAVAILABLE"
    assert [*map(answer, over_rest), *(value_of(each.result()) for each in over_grpc)] == [2, 4, 6, 8]
    assert metric(server, "nv_inference_exec_count", model="m") == before + 2


def test_deadlines_and_cancelling_take_a_request_from_the_queue(server, stub):
    before = metric(server, "opserve_requests_total", outcome="cancelled")
    with held(server, "m"):
        call, stream = (
            stub.ModelInfer.future(one_row("m", 1)),
            stub.ModelStreamInfer(iter([one_row("m", 1)] * 2)),
        )
        wait_for_queue(server, "m", 3)
        call.cancel()
        stream.cancel()
        wait_for_queue(server, "m", 0)
        assert metric(server, "opserve_requests_total", outcome="cancelled") == before + 3
        assert refused(stub.ModelInfer, one_row("m", 1), timeout=0.2)[0] == "DEADLINE_EXCEEDED"
        tritons_own = one_row("m", 1, parameters={"timeout": {"int64_param": 50_000}})
        assert refused(stub.ModelInfer, tritons_own)[0] == "DEADLINE_EXCEEDED"
        wait_for_queue(server, "m", 0)


def test_a_message_over_the_limit_and_a_failed_run(stub):
    large = service_pb2.ModelInferRequest(model_name="m", raw_input_contents=[bytes(1 << 20)])
    assert refused(stub.ModelInfer, large)[0] == "RESOURCE_EXHAUSTED"
    assert refused(list, stub.ModelStreamInfer(iter([large])))[0] == "RESOURCE_EXHAUSTED"
    assert "as ordered" in refused(stub.ModelInfer, one_row("m", RAISE))[1]


def zeros(model, rows=250_000):
    tensor = {"name": "x", "datatype": "FP32", "shape": [rows, 1]}
    return service_pb2.ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=[bytes(4 * rows)]
    )


def test_large_messages_give_their_memory_back(server, stub):
    """Together they are more than the budget of 64 MiB, and a cycle would keep each until a collection."""
    large, wrong = zeros("m"), zeros("m")
    wrong.inputs[0].name = "z"
    sizes = []
    for _ in range(80):
        streamed, failed = stub.ModelStreamInfer(iter([large, wrong]))
        assert streamed.infer_response.raw_output_contents == stub.ModelInfer(large).raw_output_contents
        assert refused(stub.ModelInfer, wrong) == ("INVALID_ARGUMENT", failed.error_message)
        sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    assert sizes[-1] - sizes[10] < 35 << 20


def test_a_stream_that_sends_faster_than_it_is_answered_waits(stub):
    assert [each.error_message for each in stub.ModelStreamInfer(iter([zeros("m")] * 80))] == [""] * 80


def test_a_burst_is_answered_or_refused_as_overload(stub):
    calls = [stub.ModelInfer.future(one_row("m", 1)) for _ in range(2500)]
    assert {call.code().name for call in calls} <= {"OK", "UNAVAILABLE"}


def test_a_stream_that_is_not_read_is_ended(start_server):
    server = start_server(*FLAGS, "--client-timeout-s", 0.5, "--max-body-mb", 4)
    server.upload("m", obedient())
    with stub_of(server) as stub:
        for is_cancelled in (True, False):
            stream = stub.ModelStreamInfer(itertools.repeat(zeros("m")))
            next(stream)
            if is_cancelled:
                stream.cancel()
        wait_for(lambda: "code=deadline_exceeded" in server.log)
        stream.cancel()
    assert "Traceback" not in server.log


def test_tokens(start_server, tmp_path):
    entry = (
        f'name = "team"\nsha256 = "{hashlib.sha256(b"team").hexdigest()}"\nrole = "infer"\nmodels = ["ours"]'
    )
    (tmp_path / "tokens.toml").write_text(f"[[token]]\n{entry}")
    server = start_server(*FLAGS, "--tokens", tmp_path / "tokens.toml", env={"OPSERVE_ADMIN_TOKEN": "admin"})
    server.http.headers["authorization"] = "Bearer admin"
    for name in ("ours", "theirs"):
        server.upload(name, obedient())
    team, admin = ([("authorization", f"Bearer {token}")] for token in ("team", "admin"))
    theirs, index = service_pb2.ModelMetadataRequest(name="theirs"), service_pb2.RepositoryIndexRequest()
    with stub_of(server) as stub:
        assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        assert refused(stub.ModelInfer, one_row("ours", 1))[0] == "UNAUTHENTICATED"
        assert refused(list, stub.ModelStreamInfer(iter([one_row("ours", 1)])))[0] == "UNAUTHENTICATED"
        assert refused(stub.ModelMetadata, theirs)[0] == "UNAUTHENTICATED"
        assert value_of(stub.ModelInfer(one_row("ours", 1), metadata=team)) == 2
        assert refused(stub.ModelInfer, one_row("theirs", 1), metadata=team)[0] == "NOT_FOUND"
        assert refused(stub.ModelMetadata, theirs, metadata=team)[0] == "NOT_FOUND"
        assert refused(stub.RepositoryIndex, index, metadata=team)[0] == "PERMISSION_DENIED"
        assert len(stub.RepositoryIndex(index, metadata=admin).models) == 2


def test_a_change_through_a_proxy_needs_a_token(stub):
    unload = service_pb2.RepositoryModelUnloadRequest(model_name="m")
    assert (
        refused(stub.RepositoryModelUnload, unload, metadata=[("x-forwarded-for", "a")])[0]
        == "PERMISSION_DENIED"
    )


def test_a_shutdown_answers_what_it_accepted_and_waits_for_no_idle_stream(start_server, tmp_path):
    server, sent = start_server(*FLAGS), queue.Queue()
    server.upload("m", obedient(), instances=1)
    with stub_of(server) as stub:
        watch = health_pb2_grpc.HealthStub(stub.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        running = stub.ModelInfer.future(one_row("m", HOLD))
        wait_for((tmp_path / "holding").exists)
        stream = stub.ModelStreamInfer(iter(sent.get, None))
        sent.put(one_row("m", 1))
        wait_for_queue(server, "m", 1)
        server.process.terminate()
        assert [each.status for each in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
        wait_for(lambda: "Finishing" in server.log)
        (tmp_path / "go").touch()
        assert (value_of(running.result()), value_of(next(stream).infer_response)) == (2 * HOLD, 2)
        assert refused(next, stream) == ("UNAVAILABLE", "The server is stopping; call again.")
        assert server.process.wait(20) == 0
        sent.put(None)
    assert "Traceback" not in server.log


def test_a_port_that_is_taken(server, tmp_path):
    port = server.grpc_address.split(":")[1]
    result = run_cli("serve", "--port", "0", "--grpc-port", port, cwd=tmp_path)
    assert (result.returncode, "change --grpc-port" in result.stderr) == (1, True)
