"""The notebook recipe, with the real JupyterHub and KubeSpawner. No notebook server runs, so the hub needs no proxy."""

import json
import sys

import pytest
import urllib3

from devtools.local.nodes import SimulatedNode, gpu
from devtools.local.processes import fetch, free_port
from devtools.paths import EXAMPLES
from devtools.waiting import wait_for
from gpufence.api import names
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


@pytest.fixture(scope="module")
def team(installation, new_team):
    SimulatedNode(installation=installation, name="node", gpus=[gpu()], sharing="mps", replicas=8).register()
    return new_team(namespaces=["default"], quota={"gpus": 2}, perUser={"gpus": 1})


@pytest.fixture(scope="module")
def hub(cluster, team, rest):
    port, config = free_port(), cluster.folder / "jupyterhub_config.py"
    config.write_text((EXAMPLES / config.name).read_text() + SETUP.format(port=port, token=TOKEN))
    bind(rest, "alice", "admin", "default")
    kubeconfig = cluster.kubeconfig("alice")
    process = cluster.spawn(
        "hub", ["env", f"KUBECONFIG={kubeconfig.path}", sys.executable, "-m", "jupyterhub", "-f", config]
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
    assert {pod["metadata"]["annotations"][names.USER_ANNOTATION] for pod in users} == {"ann@example.com", "zoë"}

    refused = hub("POST", "cy/server")
    if refused.status == 202:
        wait_for_message(hub, "cy", "in use 2 of 2")
    else:
        assert (refused.status, "in use 2 of 2" in refused.json()["message"]) == (403, True)

    team.edit(whenFull="Wait")
    team.wait_until_counted()
    hub("POST", "di/server")
    wait_for_message(hub, "di", "Waiting for GPU quota")
