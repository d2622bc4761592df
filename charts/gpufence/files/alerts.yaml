groups:
  - name: gpufence
    rules:
      - alert: GpufenceNoAccountant
        expr: absent(gpufence_accountant == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No webhook replica is counting pods, so quota is not freed and GPU pods may be refused.
      - alert: GpufenceAdmissionUnavailable
        expr: sum by (project) (rate(gpufence_admission_decisions_total{result="unavailable"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "GPU pods fail because their project's ledger cannot be reached. {{ $labels.project }}"
      - alert: GpufenceUnprovenReviews
        expr: sum(rate(gpufence_admission_unproven_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some of the API server's calls to the webhook keep failing, or another webhook removes its tickets.
      - alert: GpufenceInternalError
        expr: sum by (component) (increase(gpufence_internal_errors_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "gpufence has met a bug of its own in its {{ $labels.component }}. Its log has the traceback."
      - alert: GpufenceCacheStale
        expr: max by (resource) (gpufence_cache_age_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The webhook has not heard from the API server about {{ $labels.resource }}."
      - alert: GpufenceCertificateExpiring
        expr: min(gpufence_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook's certificate expires within 14 days. After that, GPU pods are refused.
      - alert: GpufenceGpuUnhealthy
        expr: max by (gpu_uuid, node, status) (gpufence_gpu_health{status=~"critical|failed"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gpu_uuid }} on {{ $labels.node }} is {{ $labels.status }}."
      - alert: GpufenceQuotaNearlyFull
        expr: >-
          max by (project, resource) (gpufence_project_used)
          / max by (project, resource) (gpufence_project_quota > 0) > 0.9
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Project {{ $labels.project }} uses over 90% of its quota of {{ $labels.resource }}."
      - alert: GpufenceGrantExceeded
        expr: max by (namespace, pod, finding) (gpufence_findings{finding=~"Overuse|UngrantedUse"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.namespace }}/{{ $labels.pod }} uses GPU that it was not granted."
      - alert: GpufencePodsWaitingLong
        expr: time() - min by (project) (gpufence_project_oldest_waiting_timestamp_seconds) > 86400
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A pod of project {{ $labels.project }} has waited for over a day. See gpufence queue --project {{ $labels.project }}"
      - alert: GpufenceReleasesFailing
        expr: sum(rate(gpufence_reconcile_retries_total{controller="release"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Pods have been given quota, but their gate cannot be removed. The webhook's log says why.
      - alert: GpufenceGangNotStarted
        expr: max by (project, namespace) (gpufence_findings{finding="GangNotStarted"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A gang in namespace {{ $labels.namespace }} holds quota, and not all its pods have a node."
      - alert: GpufencePreemptionBlocked
        expr: max by (project) (gpufence_findings{finding="PreemptionBlocked"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Project {{ $labels.project }} cannot get quota back, since evictions are refused. See its status."
