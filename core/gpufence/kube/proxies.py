"""Choosing the proxy for an API server, by kubectl's rules."""

import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

from gpufence.errors import InputError


def proxy_for(server: str, from_kubeconfig: str | None) -> str | None:
    if not (proxy := from_kubeconfig or _from_environment(server)):
        return None
    if proxy.lower().startswith("socks"):
        raise InputError(
            "gpufence cannot use a SOCKS proxy. Use an HTTP proxy, or forward the API server's port (ssh -L), or "
            "list the server in NO_PROXY"
        )
    return proxy if "://" in proxy else f"http://{proxy}"


def _from_environment(server: str) -> str | None:
    url, proxies = urlsplit(server), urllib.request.getproxies_environment()
    exceptions = proxies.get("no", "").replace("*.", ".").replace(" ", "")
    address = f"{url.hostname}:{url.port or (443 if url.scheme == 'https' else 80)}"
    is_named = urllib.request.proxy_bypass_environment(address, {"no": f"localhost,{exceptions}"})  # type: ignore[attr-defined]
    if is_named or "*" in exceptions.split(","):
        return None
    # urllib knows names only.
    for entry in ("127.0.0.0/8", "::1", *exceptions.split(",")):
        with suppress(ValueError):
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(entry, strict=False):
                return None
    return proxies.get(url.scheme)
