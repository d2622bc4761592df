"""The Grafana dashboard."""

import json

_MINE = 'project=~"$project"'
_CONTAINER = "gpufence_container_gpu"
_BY_POD = "{{namespace}}/{{pod}}"

# Title, unit, and each query with its legend.
PANELS: list[tuple[str, str, dict[str, str]]] = [
    (
        "Quota in use",
        "percentunit",
        {
            f"max by (project, resource) (gpufence_project_used{{{_MINE}}})"
            " / max by (project, resource) (gpufence_project_quota > 0)": "{{project}} {{resource}}"
        },
    ),
    ("Waiting pods", "none", {f"max by (project) (gpufence_project_waiting_pods{{{_MINE}}})": "{{project}}"}),
    (
        "Time waited",
        "s",
        {
            "time() - min by (project)"
            f" (gpufence_project_oldest_waiting_timestamp_seconds{{{_MINE}}})": "{{project}} longest now",
            "histogram_quantile(0.95, sum by (le, project)"
            f" (rate(gpufence_wait_duration_seconds_bucket{{{_MINE}}}[$__rate_interval])))": "{{project}} p95",
        },
    ),
    (
        "Loans, in GPU units",
        "none",
        {
            f'max by (project) (gpufence_project_{which}{{{_MINE},resource="gpus"}})': f"{{{{project}}}} {which}"
            for which in ("lent", "borrowed")
        },
    ),
    (
        "Whole GPUs held, by model",
        "none",
        {
            f"sum by (project, model) ({_CONTAINER}_share_ratio{{{_MINE}}}"
            " * on (gpu_uuid) group_left (model) max by (gpu_uuid, model) (gpufence_gpu_info))": "{{project}} {{model}}"
        },
    ),
    (
        "Quota in use, by model",
        "percentunit",
        {
            f"max by (project, model, resource) (gpufence_project_model_used{{{_MINE}}}) / max by"
            " (project, model, resource) (gpufence_project_model_quota > 0)": "{{project}} {{model}} {{resource}}"
        },
    ),
    ("Utilization", "percent", {f"avg by (project) ({_CONTAINER}_utilization_percent{{{_MINE}}})": "{{project}}"}),
    (
        "GPU memory, granted against used",
        "bytes",
        {
            f"sum by (project) ({_CONTAINER}_memory_{which}_bytes{{{_MINE}}})": f"{{{{project}}}} {which}"
            for which in ("granted", "used")
        },
    ),
    (
        "Fullest grants",
        "percentunit",
        {f"topk(10, {_CONTAINER}_memory_used_bytes{{{_MINE}}} / ({_CONTAINER}_memory_granted_bytes > 0))": _BY_POD},
    ),
    (
        "Power (estimated split)",
        "watt",
        {
            f"sum by (project) (rate({_CONTAINER}_estimated_joules_total{{{_MINE}}}[$__rate_interval]))": "{{project}}",
            "sum(rate(gpufence_gpu_idle_joules_total[$__rate_interval]))": "idle",
            "sum(rate(gpufence_gpu_unattributed_joules_total[$__rate_interval]))": "unattributed",
        },
    ),
    ("GPUs by health", "none", {"sum by (status) (gpufence_gpu_health)": "{{status}}"}),
    ("GPUs, real and simulated", "none", {"count by (simulated) (gpufence_gpu_info)": "simulated={{simulated}}"}),
    ("Available GPU memory", "bytes", {"gpufence_gpu_memory_available_bytes": "{{node}} {{gpu_uuid}}"}),
    ("Temperature", "celsius", {"gpufence_gpu_temperature_celsius": "{{node}} {{gpu_uuid}}"}),
    ("Findings", "none", {f"sum by (finding) (gpufence_findings{{{_MINE}}})": "{{finding}}"}),
    (
        "Admission decisions",
        "ops",
        {
            "sum by (result, reason)"
            f" (rate(gpufence_admission_decisions_total{{{_MINE}}}[$__rate_interval]))": "{{result}} {{reason}}"
        },
    ),
    (
        "Admission latency, 99th percentile",
        "s",
        {
            "histogram_quantile(0.99, sum by (le, phase)"
            " (rate(gpufence_admission_duration_seconds_bucket[$__rate_interval])))": "{{phase}}"
        },
    ),
]


def dashboard() -> str:
    source = {"type": "prometheus", "uid": "${datasource}"}
    project = {
        "name": "project",
        "type": "query",
        "datasource": source,
        "query": "label_values(gpufence_project_quota, project)",
    }
    panels = [
        {
            "id": number + 1,
            "type": "timeseries",
            "title": title,
            "datasource": source,
            "gridPos": {"x": number % 2 * 12, "y": number // 2 * 8, "w": 12, "h": 8},
            "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
            "targets": [
                {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
                for index, (query, legend) in enumerate(queries.items())
            ],
        }
        for number, (title, unit, queries) in enumerate(PANELS)
    ]
    variables = [
        {"name": "datasource", "type": "datasource", "query": "prometheus"},
        project | {"refresh": 2, "multi": True, "includeAll": True, "allValue": ".*"},
    ]
    document = {"uid": "gpufence", "title": "gpufence", "schemaVersion": 39, "time": {"from": "now-6h", "to": "now"}}
    return json.dumps(document | {"templating": {"list": variables}, "panels": panels}, indent=1) + "\n"
