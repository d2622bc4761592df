"""Rendering the chart."""

import json
import subprocess
from collections.abc import Iterable

import yaml

from devtools import programs
from devtools.local.processes import isolated_environment
from devtools.paths import CHART
from gpufence.api import names
from gpufence.kube.objects import Json


class RenderError(Exception):
    pass


def render(
    values: Json | None = None,
    *arguments: object,
    release: str = "gpufence",
    namespace: str = names.DEFAULT_NAMESPACE,
    helm_version: str = programs.HELM_VERSIONS[0],
) -> list[Json]:
    helm = programs.install(programs.helm(helm_version)) / "helm"
    command = [
        helm,
        "template",
        release,
        CHART,
        f"--namespace={namespace}",
        f"--kube-version={programs.KUBERNETES_VERSION}",
    ]
    done = subprocess.run(
        [str(word) for word in (*command, *arguments, "--values=-")],
        input=json.dumps(values or {}),
        env=isolated_environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise RenderError(done.stderr)
    return list(filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader)))


def find(objects: Iterable[Json], kind: str, name: str) -> Json:
    return next(each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name))
