"""Containers that really run."""

from devtools.e2e.images import IMAGE
from devtools.local.kubeconfig import output_of
from devtools.waiting import wait_for
from tests.builders import container


def shell(script="", **fields):
    """Runs the script, and then stays until it is told to stop, or /tmp/done exists."""
    stay = "trap exit TERM; until [ -e /tmp/done ]; do sleep 1 & wait; done"
    return container(**fields) | {
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", f"{script}\n{stay}"],
    }


def running_pod(team, name=""):
    def find():
        running = (pod for pod in team.pods() if pod["status"]["phase"] == "Running")
        return next((pod for pod in running if pod["metadata"]["name"].startswith(name)), None)

    return wait_for(find, "a running pod", pause=0.3)


def logs(admin, pod):
    metadata = pod["metadata"]
    return wait_for(lambda: output_of(admin.kubectl("logs", "-n", metadata["namespace"], metadata["name"])))
