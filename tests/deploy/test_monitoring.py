"""The dashboard and the alert rules, on a real Prometheus that scrapes a real service."""

import json
import random
import re
import urllib.parse

import pytest
import yaml

from harness.launch import ROOT, Server, free_port
from tests.deploy.programs import program, run
from tests.support.driver import Request, answer, connect
from tests.support.waiting import eventually

pytestmark = pytest.mark.tools
FOLDER = ROOT / "deploy/monitoring"


def rules():
    return yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]


def queries():
    dashboard = json.loads((FOLDER / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$job", "starsd").replace("$__rate_interval", "1m")
    yield re.search(r"label_values\((.*), job\)", str(dashboard["templating"]))[1]
    for rule in rules():
        # An alert's condition returns nothing while all is well. With `bool`, it returns 0.
        yield (
            re.sub(r" ([<>]|==) ", r" \1 bool ", rule["expr"]) if "alert" in rule else rule["expr"]
        )


def test_each_alert_fires_when_it_should_and_not_before():
    run("promtool", "test", "rules", FOLDER / "alerts_test.yaml")
    cases = yaml.safe_load((FOLDER / "alerts_test.yaml").read_text())["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if t["exp_alerts"]}
    assert fired == {rule["alert"] for rule in rules() if "alert" in rule}


def test_every_query_returns_data(toy_service, tmp_path):
    service = toy_service()
    port = free_port()
    scrape = {"job_name": "starsd", "static_configs": [{"targets": [service.url.split("/")[-1]]}]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(FOLDER / "alerts.yaml")],
        "scrape_configs": [scrape],
    }
    (tmp_path / "config.yaml").write_text(yaml.dump(config))
    command = [program("prometheus"), f"--config.file={tmp_path / 'config.yaml'}"]
    command += [
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with (
        Server(command, port, tmp_path / "log") as prometheus,
        connect(service.endpoint, scope="a") as client,
    ):
        request = Request(client)
        empty = set(queries())

        def has_data(query):
            try:
                reply = prometheus.get(f"/api/v1/query?{urllib.parse.urlencode({'query': query})}")
            except OSError:
                return False
            return any(each["value"][1] != "NaN" for each in json.loads(reply)["data"]["result"])

        def all_have_data():
            request.step()
            answer(client, [4, 5, 6], [random.randrange(100)])  # for which it must wait
            empty.difference_update(list(filter(has_data, empty)))
            return not empty

        assert eventually(all_have_data, 90), empty
        assert not has_data("starsd:no_such_metric")
