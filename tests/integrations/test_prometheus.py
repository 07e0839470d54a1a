"""The dashboard and the rules, against a real Prometheus that scrapes the running example."""

import json
import math
import re
import sys

import httpx2

from tests import needs
from tests.ledger.servers import INTEGRATIONS, eventually, free_port, running

FOLDER = INTEGRATIONS / "prometheus"
VARIABLES = {"$job": ".*", "$model": ".*", "$__rate_interval": "5m", "$__range": "1h"}
# The example is healthy and young, so a rule's limits are lifted to see that it selects data.
LIMITS = {"< 0.8 *": "< 99 *", " offset 1h15m": "", "< 0.1": "< Inf", "> 1.02": "> 0"}


def substitute(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def check_dashboard(get, values, output):
    dashboard = json.loads((INTEGRATIONS / "grafana" / "dashboard.json").read_text())
    found, queries = {}, {}
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            query = queries[target["legendFormat"]] = substitute(target["expr"], VARIABLES)
            found[target["legendFormat"]] = numbers = values(query)
            assert any(map(math.isfinite, numbers)), query  # an idle node has no hit rate
            for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
                assert all(label in each["metric"] for each in get("query", query=query)["result"])
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert get(f"label/{label}/values", **{"match[]": metric})
    # Over its first few scrapes, Prometheus extrapolates each counter by a different factor.
    eventually(lambda: 0.5 < values(queries["hit rate"])[0] < 1, output)
    for name in "spent", "saved", "lost", "read", "written", "switches", "compactions", "failures":
        assert found[name][0] > 0, name


def check_rules(get, values):
    (group,) = get("rules")["groups"]
    assert [rule["type"] for rule in group["rules"]] == ["recording"] * 4 + ["alerting"] * 4
    for rule in group["rules"]:
        assert rule["health"] == "ok"
        assert values(substitute(rule["query"], LIMITS)), rule["name"]


def test_every_query_finds_its_data(tmp_path):
    prometheus, port, exporter = needs.program("prometheus"), free_port(), free_port()
    faster = {":9464": f":{exporter}", "15s": "500ms", "1m": "500ms"}
    config = substitute((FOLDER / "prometheus.yml").read_text(), faster)
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "rules.yml").write_text((FOLDER / "rules.yml").read_text())
    example = [sys.executable, FOLDER / "example.py", f"--port={exporter}", "--pause=0"]
    server = [prometheus, "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    output = tmp_path / "example.out"

    def get(path, **parameters):
        return api.get(path, params=parameters).raise_for_status().json()["data"]

    def values(query):
        return [float(each["value"][1]) for each in get("query", query=query)["result"]]

    with (
        httpx2.Client(base_url=f"http://127.0.0.1:{port}/api/v1/", trust_env=False) as api,
        running(
            [*server, f"--web.listen-address=127.0.0.1:{port}"], tmp_path / "out", cwd=tmp_path
        ),
        running(example, output),
    ):
        rare = ("switches", "compactions", "failures")
        all_rose = " and ".join(f"sum(increase(langcache_{name}_total[5m])) > 0" for name in rare)
        recorded = (
            "sum(model:langcache_lost_usd:top1h) and max(node:langcache_calls:increase1h) > 20"
        )
        eventually(lambda: values(f"{all_rose} and {recorded}"), output)
        check_dashboard(get, values, output)
        check_rules(get, values)
