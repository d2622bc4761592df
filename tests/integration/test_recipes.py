"""The recipes as their page has them. JupyterHub and KubeSpawner are real, but no notebook server runs."""

import json
import re
import subprocess
import sys
from collections import Counter

import pytest
import urllib3

from devtools.local.kubeconfig import output_of
from devtools.local.nodes import gpu
from devtools.local.processes import fetch, free_port
from devtools.paths import CACHE, EXAMPLES, ROOT
from devtools.waiting import wait_for
from gpufence.api import names
from tests.builders import pod
from tests.fleets import start_fleet
from tests.lines import released
from tests.teams import bind

# The hub runs as this user.
VALUES = {"trustedCreators": ["alice"]}
TOKEN = "only-for-this-test"
SETUP = """
from jupyterhub.proxy import Proxy

class NoProxy(Proxy):
    should_start = False

    async def add_route(self, *_):
        pass

    async def get_all_routes(self):
        return {{}}

    delete_route = add_route

c.JupyterHub.proxy_class = NoProxy
c.JupyterHub.authenticator_class = "null"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{port}"
c.JupyterHub.db_url = "sqlite://"
c.JupyterHub.cookie_secret = "0" * 64
c.JupyterHub.tornado_settings = {{"slow_spawn_timeout": 3}}
c.JupyterHub.services = [{{"name": "test", "api_token": "{token}"}}]
c.JupyterHub.load_roles = [{{"name": "admin", "services": ["test"]}}]
c.KubeSpawner.namespace = "default"
"""


@pytest.fixture(scope="module", autouse=True)
def fleet(installation):
    shared = {"gpus": [gpu() for _ in range(3)], "sharing": "mps", "replicas": 4}
    start_fleet(installation, {"shared": shared, "whole": {"gpus": [gpu(), gpu()]}})


def test_the_sweep_the_gang_and_production(cluster, rest):
    def running(namespace):
        pods = rest.items(f"/api/v1/namespaces/{namespace}/pods?fieldSelector=status.phase=Running")
        return Counter(pod["metadata"]["name"].partition("-")[0] for pod in pods)

    sweep, gang, production = re.findall("```yaml(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)
    output_of(cluster.admin.kubectl("apply", "-f", EXAMPLES / "project.yaml"))
    rest.patch(f"{names.PROJECTS_PATH}/vision", {"spec": {"lending": {"minRuntime": "0s"}}}).checked()
    for recipe, expected in ((gang, {"ddp": 2}), (sweep, {"ddp": 2, "sweep": 6})):
        output_of(cluster.admin.kubectl("apply", "-f", "-", stdin=recipe))
        wait_for(lambda expected=expected: running("vision-dev") == expected)
    output_of(cluster.admin.kubectl("apply", "-f", "-", stdin=production))
    wait_for(lambda: (running("vision-prod"), running("vision-dev")) == ({"serve": 1}, {"ddp": 2, "sweep": 5}))
    assert "failed" not in rest.get("/apis/batch/v1/namespaces/vision-dev/jobs/sweep")["status"]
    pushy = pod(namespace="vision-dev", priorityClassName="production")
    wait_for(lambda: "exceeded quota: no-production" in rest.create(pushy, dry_run=True).message)


@pytest.fixture(scope="module")
def team(new_team):
    return new_team(namespaces=["default"], quota={"gpus": 2}, perUser={"gpus": 1})


def install_hub():
    """Apart from ours: kopf and aiohttp would load libraries that it brings, and that the image does not have."""
    python = CACHE / "jupyterhub/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parent.parent], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--constraint", ROOT / "constraints.txt", "jupyterhub-kubespawner"], check=True)
    return python


@pytest.fixture(scope="module")
def hub(cluster, team, rest):
    port, config = free_port(), cluster.folder / "jupyterhub_config.py"
    config.write_text((EXAMPLES / config.name).read_text() + SETUP.format(port=port, token=TOKEN))
    bind(rest, "alice", "admin", "default")
    kubeconfig = cluster.kubeconfig("alice")
    process = cluster.spawn(
        "hub", ["env", f"KUBECONFIG={kubeconfig.path}", install_hub(), "-m", "jupyterhub", "-f", config]
    )
    process.wait_until(lambda: fetch(f"http://127.0.0.1:{port}/hub/api/"))

    def ask(method, path, **options):
        url, headers = f"http://127.0.0.1:{port}/hub/api/users/{path}", {"Authorization": f"token {TOKEN}"}
        return urllib3.request(method, url, headers=headers, timeout=60, **options)

    for user in ("ann@example.com", "zoë", "cy", "di"):
        assert ask("POST", user).status == 201
    return ask


def wait_for_message(hub, user, words):
    for line in hub("GET", f"{user}/server/progress", preload_content=False):
        if line.startswith(b"data:") and words in json.loads(line[5:])["message"]:
            return
    raise AssertionError(f"the spawn page never said: {words}")


def test_each_user_is_named_and_sees_the_refusal_or_the_wait(hub, team):
    for user in ("ann@example.com", "zoë"):
        hub("POST", f"{user}/server")
    users = wait_for(lambda: len(pods := released(team)) == 2 and pods)
    assert {each["metadata"]["annotations"][names.USER_ANNOTATION] for each in users} == {"ann@example.com", "zoë"}

    refused = hub("POST", "cy/server")
    if refused.status == 202:
        wait_for_message(hub, "cy", "in use 2 of 2")
    else:
        assert (refused.status, "in use 2 of 2" in refused.json()["message"]) == (403, True)

    team.edit(whenFull="Wait")
    team.wait_until_counted()
    hub("POST", "di/server")
    wait_for_message(hub, "di", "Waiting for GPU quota")
