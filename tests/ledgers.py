"""Writing a project's ledger in place of gpufence."""

import json

from devtools.waiting import wait_for


def read_ledger(team):
    return json.loads(team.status()["ledger"])


def edit_ledger(team, **fields):
    def written():
        body = team.rest.get(team.path)
        body["status"]["ledger"] = json.dumps(json.loads(body["status"]["ledger"]) | fields)
        return team.rest.request("PUT", f"{team.path}/status", body).ok

    wait_for(written)


def reservation(team, name, *, gpus=1):
    return [f"uid-{name}", team.namespace, name, [gpus, 0, 0, 0, 1], "alice", [0] * 5, ""]
