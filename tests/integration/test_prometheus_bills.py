"""A report to bill from, on real Prometheus servers: a mixed fleet with known totals, and a live agent."""

import csv
import json
import time
from datetime import UTC, datetime

import pytest
import yaml

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.processes import free_port
from devtools.paths import GPUFENCE
from devtools.waiting import wait_for
from gpufence_agent.monitor.energy.meter import Meter
from gpufence_agent.sources.gpus.readings import MigReading
from gpufence_cli.report.prometheus import Prometheus
from tests.histories import scrape, start_prometheus
from tests.nodes import labels, local_pod, memory, process, reading, snapshot

HOURS, STEP = 30, 600
START = int(time.time()) - (HOURS + 4) * 3600
H100, L4, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA L4", "NVIDIA A100-SXM4-80GB"
RATES = "currency: EUR\nH100: 4.00\nL4: 0.50\nA100: 2.80\nkWh: 0.25\n"
# A bcrypt hash of "secret".
HASH = "$2b$04$q0DZxApR0DliiSboPjn8ye1l8F/kLXxlrGtFcYHXjUGX8zqznK9YC"


def pod(number, user, cap=0, **fields):
    return local_pod(number, cap)._replace(user=user, **fields)


def fleet(seconds):
    """Each GPU draws 100 W at rest, and only the whole H100 draws more."""
    rest = {"energy_joules": 100 * seconds}
    whole = reading(
        process(1, 20, sm=10), uuid="GPU-w", model=H100, utilization_percent=10, energy_joules=500 * seconds
    )
    yield snapshot(whole, pods=[pod(1, "ann")], given={1: ["GPU-w"]}, labels=labels("none", 1))
    shared = reading(process(2, 1), uuid="GPU-m", model=H100, utilization_percent=0, **rest)
    yield snapshot(shared, pods=[pod(2, "bo", 2, project="speech", is_on_loan=True)])
    # Three grants of 16Gi on a GPU of 24Gi.
    busy = [process(number, 4, sm=30) for number in (3, 4, 5)]
    sliced = reading(*busy, uuid="GPU-l", model=L4, memory=memory(24, 12), utilization_percent=90, **rest)
    yield snapshot(sliced, pods=[pod(number, "cy", 16) for number in (3, 4, 5)], labels=labels("time-slicing"))
    mig = MigReading(uuid="MIG-a", index=0, profile="2g.20gb", memory=memory(20, 5), processes=(process(6, 5),))
    parent = reading(uuid="GPU-p", model=A100, mig_enabled=True, mig_devices=(mig,), **rest)
    yield snapshot(parent, pods=[pod(6, "bo", project="speech")], given={6: ["MIG-a"]})


def history(hours=HOURS, **target):
    meters = [Meter(idle_watts=100) for _ in range(4)]
    for now in range(0, hours * 3600 + 1, STEP):
        for number, (latest, meter) in enumerate(zip(fleet(now), meters, strict=True)):
            meter.update(latest, now=now)
            yield from scrape(latest, meter, at=START + now, instance=f"node-{number}", **target)


@pytest.fixture(scope="module")
def url(cluster):
    return f"http://127.0.0.1:{start_prometheus(cluster, 'fleet', history=list(history()))}"


@pytest.fixture
def report(url, cluster, tmp_path):
    def run(*flags, rates=None, hours=HOURS, env=()):
        start, end = (datetime.fromtimestamp(START + each * 3600, UTC).isoformat() for each in (0, hours))
        if rates:
            (tmp_path / "rates.yaml").write_text(rates)
            flags += ("--rates", tmp_path / "rates.yaml")
        words = ("report", "--prometheus", url, "--from", start, "--to", end, *flags)
        return cluster.admin.run("env", *env, GPUFENCE, *words)

    return run


def hourly(amount):
    return pytest.approx(amount * HOURS, abs=1e-4)


def test_shares_utilization_and_cost_by_project_and_model(report):
    done = report("--by", "project,model", "-o", "json", rates=RATES)
    document = json.loads(done.stdout)
    fields = ("project", "model", "gpuHours", "wholeGpuHours", "borrowedWholeGpuHours", "utilizationPercent", "cost")
    assert [tuple(map(row.get, fields)) for row in document["rows"]] == [
        ("speech", A100, HOURS, hourly(2 / 7), 0, None, hourly(0.8)),
        ("speech", H100, HOURS, hourly(2 / 80), hourly(2 / 80), 0, hourly(0.1)),
        ("vision", H100, HOURS, HOURS, 0, 10, hourly(4 + 0.4 * 0.25)),
        ("vision", L4, 3 * HOURS, hourly(1), 0, 30, hourly(0.5)),
    ]
    assert (document["idleCost"], document["total"]["cost"]) == (hourly(0.1), hourly(5.6))
    assert (done.returncode, document["gaps"], document["rates"]["currency"]) == (0, [], "EUR")


def test_a_model_without_a_rate_is_named_and_never_priced(report):
    done = report("-o", "csv", rates="H100: 4\nL4: 0.5\nL40S: 1\n")
    costs = {row["project"]: row["cost"] for row in csv.DictReader(done.stdout.splitlines())}
    assert (costs["speech"], float(costs["vision"]), costs["(total)"]) == ("", hourly(4.5), "")
    assert (done.returncode, f'no rate for "{A100}"' in done.stderr) == (1, True)
    assert 'no GPU has the rate of "L40S"' in done.stderr


@pytest.mark.parametrize(
    ("flags", "field", "expected"),
    [
        ("--by user --sort idle", "idleWholeGpuHours", [("ann", 0.9), ("cy", 0.1), ("bo", 0.025)]),
        ("--by user --sort unused-memory", "unusedGibHours", [("ann", 60), ("cy", 36), ("bo", 16)]),
        ("--by pod --user bo --sort unused-memory", "unusedGibHours", [("pod-6", 15), ("pod-2", 1)]),
    ],
)
def test_users_and_pods_are_ranked_by_what_they_did_not_use(report, flags, field, expected):
    rows = json.loads(report(*flags.split(), "-o", "json").stdout)["rows"]
    assert [(row[flags.split()[1]], row[field]) for row in rows] == [(name, hourly(each)) for name, each in expected]


@pytest.mark.parametrize("flags", ["", "--by project,model", "--by pod --sort idle", "--by user --sort unused-memory"])
@pytest.mark.parametrize("rates", [None, RATES], ids=["plain", "priced"])
def test_the_table_fits_80_columns(report, flags, rates):
    lines = report(*flags.split(), rates=rates).stdout.splitlines()
    assert 40 < max(map(len, lines)) <= 80, "\n".join(lines)
    assert lines[-1].startswith("(total)") == bool(rates)


def test_hours_from_before_agents_reported_shares_are_not_priced(cluster, report):
    older = [line for line in history(1) if "share_ratio" not in line]
    url = f"http://127.0.0.1:{start_prometheus(cluster, 'older', history=older)}"
    done = report("--prometheus", url, "-o", "json", hours=1, rates=RATES)
    assert [(row["wholeGpuHours"], row["cost"]) for row in json.loads(done.stdout)["rows"]] == [(None, None)] * 2
    assert (done.returncode, "6.00 GPU-hours have no share" in done.stderr) == (1, True)


def test_agents_that_are_scraped_twice_are_not_billed_twice(cluster, report):
    both = sorted([*history(3, job="a"), *history(3, job="b")], key=lambda line: line.rpartition(" ")[2])
    flags = ("--prometheus", f"http://127.0.0.1:{start_prometheus(cluster, 'twice', history=both)}", "-o", "json")
    done = report(*flags, hours=3)
    assert (done.returncode, done.stdout, "is scraped twice" in done.stderr) == (1, "", True)
    assert json.loads(report(*flags, "--label", "job=a", hours=3).stdout)["total"]["gpuHours"] == 18


UNEVEN = {
    "slower-at-first": lambda now, gpu: now % (30 if now > 3 * 3600 else 60) == 0,
    "slower-until-late": lambda now, gpu: now % (30 if now > 5 * 3600 else 60) == 0,
    "failing-scrapes": lambda now, gpu: now % 150 != 60,
    "one-slower-agent": lambda now, gpu: gpu != 0 or now % 60 == 0,
}


@pytest.fixture(scope="module")
def uneven(cluster):
    """In the last case the agents are a month old, and their job is renamed halfway."""
    lines, meters = [], [Meter(idle_watts=100) for _ in range(4)]
    for now in (-30 * 86400, *range(0, 6 * 3600 + 1, 30)):
        for number, (latest, meter) in enumerate(zip(fleet(now + 30 * 86400), meters, strict=True)):
            meter.update(latest, now=now)
            cases = [{"case": name} for name, is_scraped in UNEVEN.items() if is_scraped(now, number)]
            for target in [*cases, {"case": "renamed", "job": now > 3 * 3600}] if now >= 0 else ():
                lines += scrape(latest, meter, at=START + now, instance=f"node-{number}", **target)
    return f"http://127.0.0.1:{start_prometheus(cluster, 'uneven', history=lines)}"


@pytest.mark.parametrize("case", [*UNEVEN, "renamed"])
def test_the_totals_do_not_depend_on_how_the_agents_are_scraped(report, uneven, case):
    done = report("--prometheus", uneven, "--label", f"case={case}", "--by", "user", "-o", "json", hours=6)
    document = json.loads(done.stdout)
    assert [row["wholeGpuHours"] / 6 for row in document["rows"]] == pytest.approx([1, 2 / 7 + 2 / 80, 1], rel=0.01)
    assert (document["rows"][0]["kwh"], document["gaps"]) == (pytest.approx(2.4, rel=0.01), [])


def test_a_project_that_held_nothing_gets_no_empty_bill(report):
    done = report("--project", "vison", rates=RATES)
    assert (done.stdout, 'project "vison" held no GPU' in done.stderr) == ("", True)


def test_a_partial_answer_is_no_report(cluster, report):
    down = [{"url": f"http://127.0.0.1:{free_port()}/read", "read_recent": True}]
    port = start_prometheus(cluster, "partial", history=list(history(1)), remote_read=down)
    done = report("--prometheus", f"http://127.0.0.1:{port}", hours=1)
    assert (done.returncode, done.stdout, "may be partial" in done.stderr) == (1, "", True)


def test_a_ca_basic_auth_and_headers(cluster, report, tmp_path):
    pair, ca = tmp_path / "server.pem", tmp_path / "ca.pem"
    cluster.ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    cluster.ca.cert_pem.write_to_path(ca)
    web = {"tls_server_config": {"cert_file": str(pair), "key_file": str(pair)}, "basic_auth_users": {"ann": HASH}}
    (tmp_path / "web.yaml").write_text(yaml.safe_dump(web))
    port = start_prometheus(cluster, "guarded", f"--web.config.file={tmp_path}/web.yaml", history=list(history(1)))
    flags = ("--prometheus", f"https://127.0.0.1:{port}")
    assert "CERTIFICATE_VERIFY_FAILED" in report(*flags, hours=1).stderr
    flags += ("--ca-file", ca)
    assert "answered 401" in report(*flags, hours=1).stderr
    assert report(*flags, hours=1, env=("PROMETHEUS_USERNAME=ann", "PROMETHEUS_PASSWORD=secret")).returncode == 0
    assert report(*flags, "--header", "Authorization: Basic YW5uOnNlY3JldA==", hours=1).returncode == 0


def test_a_live_scrape_of_a_real_agent(cluster, installation, new_team, rest):
    node = SimulatedNode(
        installation=installation, name="live", gpus=[gpu(utilizationPercent=0)], sharing="mps", replicas=4
    )
    node.register()
    agent, team = node.start_agent("--interval=0.3"), new_team()
    agent.wait_until_ready()
    team.create(memory="20Gi").checked()
    url = f"http://127.0.0.1:{start_prometheus(cluster, 'live', targets=[agent.metrics_port])}"
    enough = "count_over_time(gpufence_container_gpu_share_ratio[5m]) > 5"
    wait_for(lambda: Prometheus(url).values(enough, at=int(time.time())), pause=0.5)
    done = cluster.admin.gpufence("report", "--prometheus", url, "--from", "5m", "--by", "project,model", "-o", "json")
    (row,) = json.loads(done.stdout)["rows"]
    assert (row["project"], row["model"], row["utilizationPercent"]) == (team.name, f"{H100} (simulated)", 0)
    assert row["wholeGpuHours"] == pytest.approx(row["gpuHours"] / 4, rel=0.01) == row["idleWholeGpuHours"]
    assert row["gpuHours"] > 5 / 3600
    for view in ("pods", "gpus"):
        heading, first, *_ = cluster.admin.gpufence(view, "-n", team.namespace).stdout.splitlines()
        assert first[heading.index("UTIL") :].split()[0] == "0%"
