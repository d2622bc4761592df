import json
import time

import pytest
import yaml
from typer.testing import CliRunner

from devtools.paths import EXAMPLES
from gpufence_cli.main import app
from tests.builders import GPU, MEMORY, config, container, pod, project, workload

POD = """\
apiVersion: v1
kind: Pod
metadata:
  name: cafe  # café
  namespace: dev
  annotations: {gpufence.dev/memory: 4Gi}
spec:
  containers:
    - name: main
      resources:
        limits:
          nvidia.com/gpu: 1
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = [project(perContainer={"memory": "8Gi"}), config(defaults={"memory": "2Gi"})]
    (tmp_path / "policy.yaml").write_text(yaml.safe_dump_all(policy))

    def run(content, *arguments):
        text = content if isinstance(content, str | bytes) else yaml.safe_dump(content)
        (tmp_path / "in.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        words = ["check", "-f", "in.yaml", "--policy", "policy.yaml", *arguments]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return run


def verdicts(result):
    return [(each["verdict"], each["variables"]) for each in json.loads(result.stdout)["results"]]


def custom(spec):
    return {
        "apiVersion": "example.com/v1",
        "kind": "Thing",
        "metadata": {"name": "t", "namespace": "dev"},
        "spec": spec,
    }


@pytest.mark.parametrize(
    "content",
    [
        POD.encode("utf-8-sig"),
        POD.replace("\n", "\r\n"),
        POD.encode("utf-16"),
        f"# note\n---\n---\n{POD}---\n# end\n",
        POD.replace("name: cafe", "name: &n cafe\n  labels: {app: *n}"),
        POD.replace("  containers:", "  restartPolicy: Never\n  restartPolicy: Never\n  containers:"),
        json.dumps(yaml.safe_load(POD), indent="\t"),
        json.dumps(yaml.safe_load(POD)).encode("utf-16"),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(POD)]}),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(check, content):
    expected = [("admitted", {"main": {"GPU_QUOTA": "8", MEMORY: "0=4096M"}})]
    assert verdicts(check(content, "-o", "json")) == expected


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (
            POD.replace("gpu: 1", "gpu: $GPU_PER_NODE"),
            'in.yaml:12: spec.containers[0].resources.limits[nvidia.com/gpu]: "$',
        ),
        (POD.replace("  namespace", "\tnamespace"), "in.yaml:5: not valid YAML"),
        (POD.replace("4Gi", "4"), 'in.yaml:6: metadata.annotations[gpufence.dev/memory]: must be a string: write "4"'),
        (POD + POD.replace("cafe", "other"), "Is a --- missing?"),
        (POD.replace("cafe", "{{ .Name }}"), "render it first"),
        (POD.replace("namespace: dev", "namespace: FILL_ME"), "not a namespace name"),
        (POD + "        requests: {nvidia.com/gpu: 2}\n", "differs from the limit of 1"),
        (POD.encode("latin-1"), "in.yaml:4: not UTF-8"),
        (POD.replace("  namespace", "\tnamespace"), "spaces, not tabs"),
        (POD.replace("kind: ", "kind:\N{NO-BREAK SPACE}"), "no-break space"),
        (f"```yaml\n{POD}```\n", "Remove the ``` lines"),
        (POD.replace("kind: Pod", "kind: pod"), 'in.yaml:2: kind: "pod" is not a kind: write Pod'),
        (POD.replace("cafe", "My Pod"), 'in.yaml:4: metadata.name: "My Pod" is not a name'),
        ("just words", "in.yaml:1: not a Kubernetes object"),
        ("# nothing\n", "holds no Kubernetes object"),
        (workload("Deployment", pod(), replicas="$N"), "spec.replicas"),
        (config(defaults={"memory": "2GB"}), 'spec.defaults.memory: "2GB" is not a memory amount: write 2Gi'),
        (config(name="mine"), 'must be named "default"'),
        (project(quota={"gpu": 1}), "spec.quota.gpu: unknown field"),
    ],
)
def test_a_broken_file_gets_its_name_and_line(check, content, complaint):
    result = check(content)
    assert result.exit_code == 2
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30)), "1,000,000 values"),
        ("a: &a [*a]", "1,000,000 values"),
        ("[" * 500 + "]" * 500, "100 levels"),
        ("#" * 17 * 2**20, "16 MiB"),
    ],
    ids=["alias bomb", "cycle", "deep", "large"],
)
def test_input_past_a_limit_is_refused_without_being_expanded(check, content, limit):
    began = time.process_time()
    result = check(content)
    assert (result.exit_code, limit in result.stderr) == (2, True)
    assert time.process_time() - began < 5


def test_a_refusal_is_exit_1_with_the_webhooks_words(check):
    result = check(pod(memory="9Gi"))
    assert result.exit_code == 1
    assert "asked 9Gi, limit 8Gi" in result.stdout


def test_pod_templates_are_found_at_any_depth_of_a_custom_resource(check):
    templates = [{"template": pod(memory=memory)} for memory in ("1Gi", "9Gi")]
    result = check(custom({"head": {"template": pod(container(gpus=None))}, "groups": templates}), "-o", "json")
    found = [(each["template"], each["verdict"]) for each in json.loads(result.stdout)["results"]]
    assert found == [("spec.groups[0].template", "admitted"), ("spec.groups[1].template", "refused")]


@pytest.mark.parametrize(
    ("body", "note"),
    [
        (custom({"model": {"resources": {"limits": {GPU: "1"}}}}), "outside a pod template"),
        (
            custom({"podSpecPatch": '{"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}]}'}),
            "outside a pod",
        ),
        (pod(container(resource="nvidia.com/gpu-10gb")), "does not meter"),
        (pod(container(gpus=None), annotations={"gpu-fraction": "0.5"}), "another scheduler"),
        (pod(container(gpus=None), resourceClaims=[{"name": "gpu"}]), "resource claims"),
    ],
)
def test_a_gpu_that_cannot_be_judged_is_named(check, body, note):
    result = check(body)
    assert result.exit_code == 0
    assert ": not judged" in result.stdout
    assert note in result.stdout


def test_a_count_of_zero_in_a_custom_resource_is_no_gpu(check):
    assert check(custom({"resources": {"limits": {GPU: "0"}}})).stdout == "1 with no GPU\n"


def test_text_from_a_file_cannot_act_on_the_terminal(check):
    odd = pod(container("a\x1b[2J"), memory="\x1b[31m")
    result = check(yaml.safe_dump_all([odd, custom({"template": odd}) | {"metadata": {"name": "b\x1b]0;x\x07"}}]))
    assert (result.exit_code, "\x1b" in result.output) == (1, False)


def test_folders_standard_input_and_several_files_are_read_together():
    words = ["check", "-f", str(EXAMPLES / "pod.yaml"), "-", "--policy", str(EXAMPLES)]
    result = CliRunner().invoke(app, words, input=yaml.safe_dump(pod(namespace="vision-dev", memory="9Gi")))
    assert result.stdout.endswith("1 admitted, 1 refused\n")


def test_a_config_among_the_files_applies_to_the_others(check):
    result = check(yaml.safe_dump_all([pod(), config(defaults={"memory": "3Gi"})]))
    assert "0=3072M" in result.stdout


def replicas(count, **fields):
    return {"replicas": count, "template": pod(**fields)}


GANG = {"annotations": {"gpufence.dev/gang-size": "4"}}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"pytorchReplicaSpecs": {"Worker": replicas(9)}}, "9 pods can never fit"),
        ({"pytorchReplicaSpecs": {"Worker": replicas("9")}}, "9 pods can never fit"),
        ({"leaderWorkerTemplate": {"size": "9", "workerTemplate": pod()}}, "9 pods can never fit"),
        ({"pytorchReplicaSpecs": {"Master": replicas(1), "Worker": replicas(8)}}, "9 pods can never fit"),
        ({"replicatedJobs": [{"replicas": 3, "template": {"spec": {"parallelism": 3, "template": pod()}}}]}, "9 pods"),
        (
            {"replicas": 3, "leaderWorkerTemplate": {"size": 3, "leaderTemplate": pod(), "workerTemplate": pod()}},
            "9 pods",
        ),
        ({"Master": replicas(1), "Worker": replicas(3, **GANG)}, "a gang of 4 can never form"),
        ({"Master": replicas(1, **GANG), "Worker": replicas(3, **GANG)}, None),
        ({"steps": [{"template": pod()} for _ in range(9)]}, None),
        ({"Worker": replicas("many")}, None),
    ],
)
def test_the_pods_of_a_custom_resource_are_judged_together(check, spec, words):
    done = check(yaml.safe_dump_all([project(whenFull="Wait"), custom(spec)]), "-o", "json")
    warnings = [each for result in json.loads(done.stdout)["results"] for each in result["warnings"] if "never" in each]
    assert (done.exit_code, [words in each for each in warnings]) == (0, [True] if words else [])
