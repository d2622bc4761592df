"""The API client beside kubectl's habits, against servers that stand in for an API server and a proxy."""

import json
import sys
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gpufence.errors import InputError
from gpufence.kube.client import connect
from gpufence.kube.errors import ApiError
from gpufence.kube.proxies import proxy_for

PLUGIN = """
import json, pathlib, sys
count = pathlib.Path(sys.argv[1])
runs = len(count.read_text()) + 1
count.write_text("x" * runs)
print("Enter this code: 1234", file=sys.stderr)
if runs > int(sys.argv[3]):
    sys.exit(1)
status = {"token": f"token-{runs}", "expirationTimestamp": sys.argv[2]}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""


@pytest.fixture
async def server(monkeypatch):
    """Gives its `answers` in turn, and then says what it was sent."""

    async def answer(request):
        server.requests.append(request)
        return server.answers.pop(0) if server.answers else web.json_response(dict(request.headers))

    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    async with RawTestServer(answer) as server:
        server.answers, server.requests = [], []
        yield server


@pytest.fixture
def client(server, tmp_path):
    @asynccontextmanager
    async def client(user=None, **cluster):
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))} | cluster}],
            "users": [{"name": "u", "user": user or {"token": "static"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        async with connect(kubeconfig=tmp_path / "config") as api:
            yield api

    return client


@pytest.fixture
def plugin(tmp_path):
    def user(expiry="2099-01-01T00:00:00Z", *, works=9):
        (tmp_path / "runs").touch()
        arguments = ["-c", PLUGIN, str(tmp_path / "runs"), expiry, str(works)]
        return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": arguments}}

    return user


def busy(seconds, message="Too many requests"):
    return web.Response(status=429, text=message, headers={"Retry-After": str(seconds)})


async def test_it_waits_as_long_as_a_429_asks(server, client):
    server.answers += [busy(1), busy(0)]
    async with client() as api:
        began = time.monotonic()
        await api.request("POST", "/", {})
    assert (len(server.requests), time.monotonic() - began >= 1) == (3, True)


@pytest.mark.parametrize("answer", [(600,), (1, "Cannot evict pod as it would violate the pod's disruption budget.")])
async def test_it_does_not_wait_past_its_deadline_or_for_a_disruption_budget(server, client, answer):
    server.answers.append(busy(*answer))
    async with client() as api:
        with pytest.raises(ApiError) as failure:
            await api.get("/")
    assert failure.value.status == 429


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("10.1.2.3", "example.com, 10.0.0.0/8", False),
        ("[fd00::1]", "fd00::/8", False),
        ("api.example.com", "*.example.com", False),
        ("api.example.com", "localhost,*", False),
        ("127.0.0.1", "", False),
        ("11.1.2.3", "10.0.0.0/8", True),
    ],
)
def test_no_proxy_may_have_a_cidr(monkeypatch, host, no_proxy, proxied):
    monkeypatch.setenv("https_proxy", "proxy.example.com:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_for(f"https://{host}:6443", None) == ("http://proxy.example.com:3128" if proxied else None)


async def test_it_goes_through_the_proxy_and_ignores_netrc(server, client, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login ann password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", str(server.make_url("")))
    async with client(server="http://cluster.invalid") as api:
        sent = await api.get("/")
    assert (sent["Host"], sent["Authorization"]) == ("cluster.invalid", "Bearer static")


async def test_a_socks_proxy_is_refused_by_name(server, client):
    with pytest.raises(InputError, match="SOCKS"):
        async with client(**{"proxy-url": f"socks5://127.0.0.1:{server.port}"}):
            pass


async def test_a_plugins_prompt_is_shown_and_its_token_is_kept_until_it_is_refused(server, client, plugin, capfd):
    async with client(plugin()) as api:
        assert [(await api.get("/"))["Authorization"] for _ in range(2)] == ["Bearer token-1"] * 2
        server.answers.append(web.Response(status=401))
        assert (await api.get("/"))["Authorization"] == "Bearer token-2"
    assert "Enter this code: 1234" in capfd.readouterr().err


async def test_an_expired_token_is_renewed_and_a_plugin_that_fails_sends_nothing(server, client, plugin):
    async with client(plugin("2020-01-01T00:00:00Z", works=2)) as api:
        assert [(await api.get("/"))["Authorization"] for _ in range(2)] == ["Bearer token-1", "Bearer token-2"]
        with pytest.raises(ApiError, match="credential plugin"):
            await api.get("/")
    assert len(server.requests) == 2


@pytest.mark.parametrize("token", ["", None, "two\nlines"])
async def test_a_plugin_that_prints_no_token_sends_nothing(server, client, plugin, token):
    printing = {"command": "echo", "args": [json.dumps({"status": {"token": token}})]}
    async with client({"exec": plugin()["exec"] | printing}) as api:
        with pytest.raises(ApiError, match="printed no credentials"):
            await api.get("/")
    assert server.requests == []


async def test_a_kubeconfigs_other_identities_are_used_or_refused(client):
    async with client({"token": "t", "as": "bob", "as-groups": ["lab"]}) as api:
        assert {"Impersonate-User": "bob", "Impersonate-Group": "lab"}.items() <= (await api.get("/")).items()
    with pytest.raises(InputError, match="azure"):
        async with client({"auth-provider": {"name": "azure"}}):
            pass


@pytest.mark.parametrize("body", ["", "denied", '{"error": "denied"}', "[]"])
async def test_an_error_that_is_no_status_keeps_its_words(server, client, body):
    server.answers.append(web.Response(status=403, text=body, content_type="application/json"))
    async with client() as api:
        with pytest.raises(ApiError) as failure:
            await api.get("/")
    assert (failure.value.status, str(failure.value)) == (403, body)


async def test_a_plugin_that_is_missing_gives_its_install_hint(server, client, plugin):
    async with client({"exec": plugin()["exec"] | {"command": "./absent", "installHint": "Install it."}}) as api:
        with pytest.raises(ApiError, match="Install it"):
            await api.get("/")
    assert server.requests == []
