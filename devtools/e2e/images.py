"""The images of this tree and of the last release, and a sandbox image, built without Docker or a registry."""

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
# What the upgrade test starts from: 0.1.0.
RELEASED_COMMIT, RELEASED_TAG = "2e8ea84", "released"
RELEASED_TREE = FOLDER / f"tree-{RELEASED_COMMIT}"
_RELEASED_IMAGE = f"{REPOSITORY}:{RELEASED_TAG}"
ARCHIVES = {
    IMAGE: FOLDER / "gpufence.tar",
    _RELEASED_IMAGE: FOLDER / f"gpufence-{RELEASED_COMMIT}.tar",
    SANDBOX_IMAGE: FOLDER / "sandbox.tar",
}
_BASE = FOLDER / "base.tar"


def _run(*command: object, folder: Path = ROOT) -> str:
    # In a mount namespace of its own, so that an interrupted build leaves no mount.
    words = ["unshare", "--mount", *map(str, command)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(words[2:])} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout.strip()


def build_images() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("Building the image", file=sys.stderr)
    if not _BASE.exists():
        _bootstrap_base()
    trees = {IMAGE: ROOT}
    if not (ARCHIVES[_RELEASED_IMAGE].exists() and RELEASED_TREE.exists()):
        _export_released_tree()
        trees[_RELEASED_IMAGE] = RELEASED_TREE
    wheels = ["--python-version=3.11", "--only-binary=:all:", "--constraint=constraints.txt", "--dest=.cache/wheels"]
    for tree in trees.values():
        _run(sys.executable, "-m", "pip", "download", *wheels, ".", "hatchling", folder=tree)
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
        for image, tree in trees.items():
            build = ["bud", "--isolation=chroot", *arguments, "--file=deploy/Dockerfile", f"--tag={image}", "."]
            _run(*buildah, *build, folder=tree)
        for image in (*trees, SANDBOX_IMAGE):
            draft = Path(storage, "image.tar")
            _run(*buildah, "push", image, f"docker-archive:{draft}:{image}")
            shutil.move(draft, ARCHIVES[image])


def _export_released_tree() -> None:
    """This needs the repository's history, which a shallow clone lacks."""
    shutil.rmtree(RELEASED_TREE, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        _run("git", "archive", f"--output={scratch}/tree.tar", RELEASED_COMMIT)
        RELEASED_TREE.mkdir()
        _run("tar", "-C", RELEASED_TREE, "-xf", f"{scratch}/tree.tar")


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
