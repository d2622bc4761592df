import hashlib
import io
import subprocess
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from devtools.programs import Bundle, Download, InstallError, install

SCRIPT = b"#!/bin/sh\necho ran\n"


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """A release server, on a machine with no conda."""
    served = tmp_path / "served"
    served.mkdir()
    (served / "tool").write_bytes(SCRIPT)
    (served / "tool.sha256").write_text(hashlib.sha256(SCRIPT).hexdigest())
    with tarfile.open(served / "kit.tar.gz", "w:gz") as tar:
        member = tarfile.TarInfo("../../kit-v1/packed")
        member.size = len(SCRIPT)
        tar.addfile(member, io.BytesIO(SCRIPT))
    digest = hashlib.sha256((served / "kit.tar.gz").read_bytes()).hexdigest()
    (served / "SHA256SUMS").write_text(f"{'0' * 64}  other.tar.gz\n{digest}  kit.tar.gz\n")
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        downloads = (Download(f"{url}/tool", f"{url}/tool.sha256"), Download(f"{url}/kit.tar.gz", f"{url}/SHA256SUMS"))
        yield served, partial(install, Bundle("kit", ("tool", "packed"), (), downloads), under=tmp_path / "programs")
        server.shutdown()


def test_plain_and_packed_programs_are_installed_once(releases):
    served, run_install = releases
    folder = run_install()
    assert [subprocess.check_output(folder / name) for name in ("tool", "packed")] == [b"ran\n"] * 2
    (served / "tool").unlink()
    assert run_install() == folder


@pytest.mark.parametrize("name", ["tool", "kit.tar.gz"])
def test_a_download_that_differs_from_its_checksum_is_refused_every_time(releases, name):
    served, run_install = releases
    (served / name).write_bytes(b"tampered")
    for _ in range(2):
        with pytest.raises(InstallError, match=f"{name} does not match"):
            run_install()


def test_a_failed_download_names_its_address(releases):
    served, run_install = releases
    (served / "SHA256SUMS").unlink()
    with pytest.raises(InstallError, match=r"cannot download .*SHA256SUMS"):
        run_install()
