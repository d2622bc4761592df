import json
import subprocess

import pytest

from devtools import programs
from devtools.generate.files import generated_files
from devtools.local.chart import RenderError, find, render
from devtools.local.processes import isolated_environment
from devtools.paths import CHART, ROOT
from gpufence.api import names
from gpufence.kube.selectors import selects
from gpufence.settings import Settings
from gpufence_webhook.admission.secret_paths import is_exposed

EXISTING = {"tls": {"mode": "existingSecret", "secretName": "mine", "caBundle": "PEM"}}


@pytest.mark.parametrize("version", programs.HELM_VERSIONS)
def test_helm_lint_passes(version):
    command = [programs.install(programs.helm(version)) / "helm", "lint", "--strict", "--kube-version=1.30.0", CHART]
    done = subprocess.run(command, capture_output=True, text=True, env=isolated_environment())
    assert done.returncode == 0, done.stdout + done.stderr


def test_generated_files_have_not_drifted():
    drifted = [name for name, text in generated_files().items() if (ROOT / name).read_text() != text]
    assert not drifted, "run `make generate`"


def test_the_charts_defaults_are_the_commands_defaults():
    annotations = find(render(), "ClusterRole", "gpufence-viewer")["metadata"]["annotations"]
    assert json.loads(annotations[names.SETTINGS_ANNOTATION]) == Settings().model_dump(mode="json")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"mdoe": "Audit"}, "mdoe"),
        ({"mode": "audit"}, "mode"),
        ({"webhook": {"replica": 1}}, "replica"),
        ({"sizedResources": ["no-group"]}, "sizedResources"),
        ({"image": {"repository": "example.com:5000/gpufence:0.2.0"}}, "repository"),
        ({"webhook": {"networkPolicy": {"apiServerCidrs": ["10.0.0.1"]}}}, "apiServerCidrs"),
        ({"tls": {"mode": "existingSecret", "secretName": "mine"}}, "tls.caBundle"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    with pytest.raises(RenderError, match=named):
        render(values)


@pytest.mark.parametrize("values", [{"tls": {"mode": "certManager"}}, EXISTING])
def test_these_certificate_modes_render_the_same_every_time(values):
    assert render(values) == render(values)


@pytest.mark.parametrize("version", programs.HELM_VERSIONS)
def test_every_webhook_trusts_the_ca_in_the_secret(version):
    objects = render(helm_version=version)
    bundles = {hook["clientConfig"]["caBundle"] for each in objects for hook in each.get("webhooks", ())}
    assert bundles == {find(objects, "Secret", "gpufence-tls")["data"]["ca.crt"]}


@pytest.mark.parametrize("file", sorted((ROOT / "deploy/values").iterdir()), ids=lambda file: file.name)
def test_the_shipped_values_files_render(file):
    assert find(render({}, f"--values={file}"), "DaemonSet", "gpufence-agent") != find(
        render(), "DaemonSet", "gpufence-agent"
    )


def test_no_render_has_a_path_that_can_be_guessed():
    def paths(values):
        return {
            hook["clientConfig"]["service"].get("path") for each in render(values) for hook in each.get("webhooks", ())
        }

    first, second = paths({}), paths({})
    assert (len(first), first & second, min(map(len, first)) > 32) == (4, set(), True)
    assert paths(EXISTING) == paths({"tls": {"mode": "certManager"}}) == {None}


def test_exactly_the_webhooks_that_fail_closed_have_an_exposed_path():
    hooks = [hook for each in render({}) for hook in each.get("webhooks", ())]
    kinds = {(hook["failurePolicy"], is_exposed(hook["clientConfig"]["service"]["path"])) for hook in hooks}
    assert kinds == {("Fail", True), ("Ignore", False)}


def test_by_default_only_monitoring_namespaces_reach_each_metrics_port():
    objects = render({"pipelines": {"enabled": True}})
    for kind, name in (("Deployment", "webhook"), ("DaemonSet", "agent"), ("Deployment", "pipelines")):
        template = find(objects, kind, f"gpufence-{name}")["spec"]["template"]
        policy = find(objects, "NetworkPolicy", f"gpufence-{name}")["spec"]
        assert policy["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        ports = {each["containerPort"]: each["name"] for each in template["spec"]["containers"][0]["ports"]}
        sources = {ports[port["port"]]: rule.get("from") for rule in policy["ingress"] for port in rule["ports"]}
        assert sources.keys() == set(ports.values())
        (namespaces,) = sources["metrics"][0]["namespaceSelector"]["matchExpressions"]
        assert ("monitoring" in namespaces["values"], "default" in namespaces["values"]) == (True, False)
        assert sources.get("https") is None


def test_the_api_servers_addresses_narrow_the_webhooks_port_with_or_without_the_metrics_policy():
    off = {"monitoring": {"networkPolicy": {"enabled": False}}}
    assert [each for each in render(off) if each["kind"] == "NetworkPolicy"] == []
    objects = render(off | {"webhook": {"networkPolicy": {"apiServerCidrs": ["10.0.0.0/28"]}}})
    (policy,) = (each for each in objects if each["kind"] == "NetworkPolicy")
    assert [rule.get("from") for rule in policy["spec"]["ingress"]] == [[{"ipBlock": {"cidr": "10.0.0.0/28"}}], None]


def agent_pod(*arguments):
    return find(render({}, *arguments), "DaemonSet", "gpufence-agent")["spec"]["template"]


@pytest.mark.parametrize("arguments", [(), ("--set=agent.nodeSelector.pool=gpu",)])
@pytest.mark.parametrize(
    ("labels", "runs"),
    [
        ({}, True),
        ({"nvidia.com/gpu.deploy.client": "true", "nvidia.com/gpu.deploy.dcgm-exporter": "false"}, True),
        ({"nvidia.com/gpu.deploy.client": "paused-for-driver-upgrade"}, False),
        ({"nvidia.com/gpu.deploy.client": "false"}, False),
        ({"nvidia.com/gpu.deploy.operator-validator": "paused-for-driver-upgrade"}, False),
        ({"nvidia.com/gpu.deploy.device-plugin": "paused-for-mig-change"}, False),
        ({"gpufence.dev/pause-agent": "true"}, False),
    ],
)
def test_the_agent_steps_aside_when_the_gpu_operator_or_an_admin_asks(arguments, labels, runs):
    node_labels = {"nvidia.com/gpu.present": "true", "pool": "gpu", **labels}
    assert selects(agent_pod(*arguments)["spec"], "node", node_labels) == runs


@pytest.mark.parametrize(
    ("device", "runs"), [("10de", True), ("0302_10de", True), ("0300_10de", True), ("8086", False)]
)
def test_the_agent_finds_gpu_nodes_by_the_operators_labels(device, runs):
    node_labels = {f"feature.node.kubernetes.io/pci-{device}.present": "true"}
    assert selects(agent_pod()["spec"], "node", node_labels) == runs


def test_under_nri_the_agent_gets_nvml_without_privileges_or_a_runtime_class():
    template = agent_pod(f"--values={ROOT}/deploy/values/gpu-operator-nri.yaml")
    (agent,) = template["spec"]["containers"]
    assert template["metadata"]["annotations"] == {"nvidia.cdi.k8s.io/container.agent": "management.nvidia.com/gpu=all"}
    assert ("runtimeClassName" in template["spec"], "privileged" in agent["securityContext"]) == (False, False)
    assert "NVIDIA_VISIBLE_DEVICES" not in str(agent["env"])
