"""The report, dashboard and alerts, on a real Prometheus that holds three simulated hours from the agent's meter."""

import csv
import json
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from devtools import programs
from devtools.local.chart import find, render
from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.processes import free_port
from devtools.paths import CHART
from devtools.waiting import wait_for
from gpufence_agent.monitor.energy.meter import Meter
from gpufence_cli.report.prometheus import Prometheus
from tests.histories import scrape, start_prometheus
from tests.inventories import finding, publish
from tests.models import model
from tests.nodes import labels, local_pod, process, reading, snapshot
from tests.pools import member

HOUR, STEP = 3600, 30
ODD = '=HYPERLINK("x"),é\\"} or up{a="'
ALICE = local_pod(1, 8)
BOB = local_pod(2, 4)._replace(project="speech", namespace="audio", user=ODD)
START = int(time.time()) - 3 * HOUR - 60
# The agent is down for three minutes, twice. The second time it comes back in a new pod, and so as new series.
DOWN = 180
RESTART, NEW_POD = HOUR + 1200, HOUR + 2400
# Later it runs on, but Prometheus misses ten minutes.
GAP = range(2 * HOUR + 630, 2 * HOUR + 1201)


def history():
    """400 W, of which 100 idle. Alice runs throughout. In the second hour Bob takes two thirds of the activity.
    The agent had been counting for an hour before Prometheus first saw it."""
    meter = Meter(idle_watts=100)
    for now in range(-HOUR, 3 * HOUR + 1, STEP):
        if any(stop < now < stop + DOWN for stop in (RESTART, NEW_POD)):
            meter = Meter(idle_watts=100)
            continue
        both = HOUR < now <= 2 * HOUR
        processes = [process(1, 6, sm=20), *[process(2, 1, sm=40)] * both]
        gpu = reading(*processes, energy_joules=400 * (now + HOUR), temperature_celsius=60)
        latest = snapshot(gpu, pods=[ALICE, *[BOB] * both], labels=labels("time-slicing"))
        meter.update(latest, now=now)
        if now >= 0 and now not in GAP:
            yield from scrape(latest, meter, at=START + now, instance=f"pod-{int(now > NEW_POD)}")


@pytest.fixture(scope="module")
def url(cluster, installation):
    targets = [installation.webhooks[0].metrics_port]
    return f"http://127.0.0.1:{start_prometheus(cluster, 'prometheus', history=list(history()), targets=targets)}"


@pytest.fixture
def report(url, cluster):
    def run(start, end, *flags):
        period = (datetime.fromtimestamp(START + each, UTC).isoformat() for each in (start, end))
        return cluster.admin.gpufence(
            "report", "--prometheus", url, "--from", next(period), "--to", next(period), *flags
        )

    return run


def kwh(watts, seconds):
    return pytest.approx(watts * seconds / 3.6e6, abs=1e-6)


def spans_of(document):
    gaps = document["gaps"]
    return [[datetime.fromisoformat(gap[side]).timestamp() - START for side in ("from", "to")] for gap in gaps]


def test_totals_are_exact_while_the_agent_runs(report):
    document = json.loads(report(0, RESTART, "-o", "json").stdout)
    assert [list(row.values())[:5] for row in document["rows"]] == [
        ["speech", *(pytest.approx(amount / 3, abs=1e-6) for amount in (1, 4, 1)), kwh(200, 1200)],
        ["vision", *(pytest.approx(amount * 4 / 3, abs=1e-6) for amount in (1, 8, 6)), kwh(300, HOUR + 400)],
    ]
    assert (document["idleKwh"], document["unattributedKwh"], document["gaps"]) == (kwh(100, RESTART), 0, [])


def test_energy_that_is_drawn_while_the_agent_restarts_is_unattributed_and_not_lost(report):
    document = json.loads(report(0, 2 * HOUR, "-o", "json").stdout)
    counted = HOUR - 2 * DOWN
    assert [row["kwh"] for row in document["rows"]] == [kwh(200, counted), kwh(300, HOUR + counted / 3)]
    assert (document["idleKwh"], document["unattributedKwh"]) == (kwh(100, HOUR + counted), kwh(400, 2 * DOWN))
    parts = [*(row["kwh"] for row in document["rows"]), document["idleKwh"], document["unattributedKwh"]]
    assert sum(parts) == pytest.approx(0.8, abs=1e-5)
    assert spans_of(document) == [pytest.approx([stop, stop + DOWN], abs=60) for stop in (RESTART, NEW_POD)]


def test_gaps_are_named_and_energy_from_before_the_first_scrape_is_left_out(report):
    document = json.loads(report(-25 * HOUR, 3 * HOUR, "--by", "namespace", "-o", "json").stdout)
    counted = HOUR - 2 * DOWN
    assert [(row["namespace"], row["kwh"]) for row in document["rows"]] == [
        ("audio", kwh(200, counted)),
        ("dev", kwh(300, 2 * HOUR + counted / 3)),
    ]
    assert document["unattributedKwh"] == kwh(400, 2 * DOWN)
    assert document["rows"][1]["gpuHours"] == pytest.approx(3 - (600 + 2 * (DOWN - STEP)) / HOUR, abs=0.01)
    first, *_, last = spans_of(document)
    assert [first, last] == [pytest.approx([-25 * HOUR, 0], abs=60), pytest.approx([GAP.start, GAP.stop], abs=60)]
    table = report(0, 3 * HOUR)
    assert "gap: no data for any GPU" in table.stderr
    assert table.stdout.splitlines()[-2].split() == ["(idle)", "0.290"]


def test_a_name_stays_text_in_promql_and_in_a_spreadsheet(report):
    rows = list(csv.reader(report(0, 2 * HOUR, "--by", "user", "--user", ODD, "-o", "csv").stdout.splitlines()))
    assert [row[:2] for row in rows] == [["user", "gpu_hours"], [f"'{ODD}", "0.916667"]]


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--from", "01/02/2026"], 2, "is not a time"),
        (["--from", "1d", "--to", "2d"], 2, "before --to"),
        (["--from", "999d"], 2, "limit of 400 days"),
        (["--prometheus", "localhost:9090"], 2, "write an address"),
        (["--prometheus", "http://[::1:9090"], 2, "write an address"),
        (["--from", "9d", "--to", "8d"], 1, "no gpufence metrics"),
        (["--prometheus", f"http://127.0.0.1:{free_port()}"], 1, "cannot reach Prometheus"),
    ],
    ids=range(7),
)
def test_a_report_that_cannot_be_made_says_why_in_one_line(report, flags, code, words):
    done = report(0, HOUR, *flags)
    assert (done.returncode, words in done.stderr, done.stderr.count("\n")) == (code, True, 1)


def test_every_query_of_the_dashboard_finds_data(url, installation, new_team, rest):
    node = SimulatedNode(installation=installation, name="node", gpus=[gpu()])
    node.register()
    team = new_team()
    publish(rest, node, finding(team.create(nodeName=node.name).checked()))
    waiting = new_team(**member(1), models=[model("h100", gpus=1)])
    for _ in range(2):
        waiting.create().checked()
    shipped = find(render({"monitoring": {"dashboard": {"enabled": True}}}), "ConfigMap", "gpufence-dashboard")
    for panel in json.loads(shipped["data"]["gpufence.json"])["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$project", ".*").replace("$__rate_interval", "30m")
            # The simulated hours ended before the tests began.
            times = (START + 3 * HOUR, None)
            wait_for(
                lambda q=query, times=times: any(Prometheus(url).values(q, at=at or int(time.time())) for at in times),
                query,
            )


def test_the_alert_rules_pass_promtool_and_are_what_the_chart_ships():
    cases = Path(__file__).with_name("alert-cases.yaml")
    done = subprocess.run(
        [programs.install(programs.prometheus()) / "promtool", "test", "rules", cases], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    monitoring = {"rules": {"enabled": True}, "podMonitor": {"enabled": True}, "labels": {"release": "mine"}}
    objects = render({"monitoring": monitoring})
    rules = find(objects, "PrometheusRule", "gpufence-monitoring")["spec"]
    assert rules == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert all(f'alertname="{rule["alert"]}"' in cases.read_text() for rule in rules["groups"][0]["rules"])
    assert find(objects, "PodMonitor", "gpufence-monitoring")["metadata"]["labels"]["release"] == "mine"
