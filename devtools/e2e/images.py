"""The gpufence image and a sandbox image, built without Docker or a registry."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from devtools.paths import CACHE, ROOT

REPOSITORY, TAG = "localhost/gpufence", "e2e"
IMAGE = f"{REPOSITORY}:{TAG}"
SANDBOX_IMAGE = "localhost/sandbox:e2e"
FOLDER = CACHE / "e2e"
ARCHIVES = {IMAGE: FOLDER / "gpufence.tar", SANDBOX_IMAGE: FOLDER / "sandbox.tar"}
_BASE = FOLDER / "base.tar"
_WHEELS = CACHE / "wheels"


def _run(*command: object) -> str:
    # In a mount namespace of its own, so that an interrupted build leaves no mount.
    words = ["unshare", "--mount", *map(str, command)]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(words[2:])} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout.strip()


def build_images() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("Building the image", file=sys.stderr)
    if not _BASE.exists():
        _bootstrap_base()
    wheels = ["--python-version=3.11", "--only-binary=:all:", "--constraint=constraints.txt", f"--dest={_WHEELS}"]
    _run(sys.executable, "-m", "pip", "download", *wheels, ".", "hatchling")
    with tempfile.TemporaryDirectory() as storage:
        buildah = ["buildah", f"--root={storage}/root", f"--runroot={storage}/run", "--storage-driver=vfs"]

        def from_scratch(image: str, source: object, target: str, *settings: str) -> None:
            container = _run(*buildah, "from", "scratch")
            _run(*buildah, "add", container, source, target)
            _run(*buildah, "config", *settings, container)
            _run(*buildah, "commit", container, image)

        from_scratch("localhost/base", _BASE, "/", "--env=PATH=/usr/bin:/bin")
        from_scratch(SANDBOX_IMAGE, shutil.which("busybox"), "/sleep", '--entrypoint=["/sleep", "inf"]')
        arguments = [
            "--build-arg=BASE=localhost/base",
            "--build-arg=PIP_FLAGS=--no-index --find-links=/src/.cache/wheels",
        ]
        _run(*buildah, "bud", "--isolation=chroot", *arguments, "--file=deploy/Dockerfile", f"--tag={IMAGE}", ".")
        for image, archive in ARCHIVES.items():
            archive.unlink(missing_ok=True)
            _run(*buildah, "push", image, f"docker-archive:{archive}:{image}")


def _bootstrap_base() -> None:
    """What the official slim Python image is: Debian and Python."""
    with tempfile.TemporaryDirectory() as scratch:
        root, draft = Path(scratch, "root"), _BASE.with_suffix(".new")
        _run("debootstrap", "--variant=minbase", "--include=python3,python3-venv,ca-certificates", "bookworm", root)
        unwanted = (
            f"--exclude=./{path}/*" for path in ("dev", "var/cache/apt", "var/lib/apt/lists", "usr/share/locale")
        )
        _run("tar", *unwanted, "-C", root, "-cf", draft, ".")
        draft.replace(_BASE)
