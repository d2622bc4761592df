"""Writing a project's ledger in place of gpufence."""

import json

from devtools.waiting import wait_for

FROM_RELEASE_0_1_0 = (
    '{"format":1,"stamp":["lease",2,731],"generation":3,"namespaces":["dev","prod"],"used":[3,1,4096,50,3],'
    '"uncapped":1,"reservations":[["uid","dev","train",[1,0,2048,25,1],"alice",[1,0,512,0,1],"bob"]],'
    '"users":{"alice":[2,0,4096,50,2]},"holds":[["bob",[1,0,1024,10,1],1767268800.5]]}'
)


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
