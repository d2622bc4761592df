import json

from devtools.e2e.images import IMAGE
from devtools.local.kubeconfig import output_of
from devtools.waiting import wait_for
from tests.builders import MEMORY
from tests.running import logs


def test_run_starts_a_container_with_its_words_intact(admin, release, new_team):
    release.install()
    team, words = new_team(), "$(GPU_QUOTA) $$ 'é'"
    command = ["sh", "-c", f'echo "$1" "${MEMORY}"', "-", words]
    output_of(admin.gpufence("run", "echo", "-n", team.namespace, "--image", IMAGE, "--memory", "1Gi", "--", *command))
    wait_for(lambda: team.pods()[0]["status"]["phase"] == "Succeeded")
    assert logs(admin, team.pods()[0]) == f"{words} 0=1024M\n"


def test_doctor_is_content_except_that_its_probe_pod_finds_no_real_gpu(admin, release, new_team):
    release.install()
    team = new_team()
    # The probe leaves a node alone while the pods of earlier tests are still ending there.
    wait_for(lambda: not admin.rest.items("/api/v1/pods?labelSelector=gpufence.dev/project"), seconds=120)
    checks = json.loads(admin.gpufence("doctor", "--probe", "-n", team.namespace, "-o", "json").stdout)["checks"]
    assert [check for check in checks[:-1] if check["status"] != "ok"] == []
    assert (checks[-1]["status"], "libcuda.so.1 is not here" in checks[-1]["details"][0]) == ("failed", True)
    wait_for(lambda: not team.pods())
