"""The Grafana dashboard asks only for what a server gives."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from support.servers import ROOT
from support.versions import times

DASHBOARD = json.loads((ROOT / "docker/grafana/dashboards/opserve.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def test_each_query_names_metrics_and_labels_that_exist(server):
    server.upload("m", times(2))
    server.infer("m", {"x": [[1, 2]]}, timings="true")
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    labels = {sample.name: sample.labels.keys() for family in families for sample in family.samples}
    for query in [*QUERIES, *(variable["query"] for variable in DASHBOARD["templating"]["list"])]:
        metrics = re.findall(r"opserve_\w+", query)
        grouped = {name for names in re.findall(r"by \((.*?)\)", query) for name in names.split(", ")}
        assert metrics, query
        for metric in metrics:
            assert grouped | set(re.findall(r"(\w+)!?=", query)) <= labels[metric], query
