"""Generated graphs, with runs of the bare runtime as the oracle."""

import pytest

from batching.planted_graphs import MIXING, network, requests
from batching.truth import check_claims, merging_is_harmless
from batching.wild_graphs import wild_graph
from opserve.batching.analysis import analyse_rows

PLANTINGS = 6


@pytest.mark.parametrize("kind", range(len(MIXING)))
def test_no_graph_with_a_planted_node_passes(kind):
    for seed in range(kind * PLANTINGS, (kind + 1) * PLANTINGS):
        model = network(seed, MIXING[kind])
        assert not merging_is_harmless(model, requests(seed)), "the planted node has no effect"
        assert not analyse_rows(model).independent, seed


def test_graphs_without_one_pass():
    passed = 0
    for seed in range(200):
        model = network(seed)
        assert merging_is_harmless(model, requests(seed)), seed
        check_claims(model, requests(seed), {"x0"})
        passed += analyse_rows(model).independent
    assert passed >= 190


def test_the_server_merges_only_graphs_without_a_planted_node(server):
    for seed, planted in enumerate(MIXING):
        server.upload("rows-planted", network(seed, planted))
        batching = server.describe("rows-planted")["batching"]
        assert not batching["enabled"], planted
        assert "Node '" in batching["reason"]
    merged = 0
    for seed in range(40):
        server.upload("rows-planted", network(seed))
        merged += server.describe("rows-planted")["batching"]["enabled"]
    server.http.delete("/models/rows-planted")
    assert merged >= 38


def test_every_claim_about_a_graph_of_random_ops_holds():
    followed = refused = 0
    for seed in range(400):
        graph = wild_graph(seed)
        if graph.model.graph.node:
            claims = check_claims(graph.model, graph.requests, {"x"})
            followed += len(graph.shapes.keys() & claims.keys())
            refused += len(graph.shapes.keys() - claims.keys() - {"x"})
    assert min(followed, refused) > 500, "the generator should make plenty of both kinds"
