import json
import subprocess

import pytest

from devtools import programs
from devtools.generate.files import generated_files
from devtools.local.chart import RenderError, find, render
from devtools.local.processes import isolated_environment
from devtools.paths import CHART, ROOT
from gpufence import names
from gpufence.settings import Settings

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
    assert (len(first), first & second, min(map(len, first)) > 32) == (2, set(), True)
    assert paths(EXISTING) == paths({"tls": {"mode": "certManager"}}) == {None}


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
