# For `promtool test rules`. All is well for 20 minutes, and then everything goes wrong.
rule_files: [../../charts/gpufence/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: gpufence_accountant, values: 1+0x20 0+0x100}
      - {series: 'gpufence_admission_decisions_total{result="unavailable"}', values: 0+0x20 1+1x100}
      - {series: gpufence_admission_unproven_total, values: 0+0x20 1+1x100}
      - {series: 'gpufence_internal_errors_total{component="cache"}', values: 0+0x80 1+0x40}
      - {series: 'gpufence_cache_age_seconds{resource="pods"}', values: 60+0x20 120+60x100}
      - {series: gpufence_certificate_expiry_timestamp_seconds, values: 1211400+0x121}
      - {series: 'gpufence_gpu_health{gpu_uuid="a", status="failed"}', values: 0+0x20 1+0x100}
      - {series: 'gpufence_gpu_health{gpu_uuid="b", status="healthy"}', values: 1+0x121}
      - {series: 'gpufence_project_used{project="p", resource="gpus"}', values: 9+0x20 10+0x100}
      - {series: 'gpufence_project_quota{project="p", resource="gpus"}', values: 10+0x121}
      - {series: 'gpufence_project_used{project="p", resource="exclusive_gpus"}', values: 1+0x121}
      - {series: 'gpufence_project_quota{project="p", resource="exclusive_gpus"}', values: 0+0x121}
      - {series: 'gpufence_findings{pod="a", finding="Overuse"}', values: _x21 1+0x100}
      - {series: 'gpufence_findings{pod="b", finding="NotEnforced"}', values: 1+0x121}
      - {series: 'gpufence_project_oldest_waiting_timestamp_seconds{project="p"}', values: -85000+0x121}
      - {series: 'gpufence_reconcile_retries_total{controller="release"}', values: 0+0x20 1+1x100}
      - {series: 'gpufence_reconcile_retries_total{controller="usage"}', values: 0+1x121}
      - {series: 'gpufence_findings{pod="c", finding="GangNotStarted"}', values: _x21 1+0x100}
      - {series: 'gpufence_findings{pod="d", finding="PreemptionBlocked"}', values: _x21 1+0x100}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 100m
        exp_samples:
          - {labels: '{alertname="GpufenceNoAccountant"}', value: 1}
          - {labels: '{alertname="GpufenceAdmissionUnavailable"}', value: 1}
          - {labels: '{alertname="GpufenceUnprovenReviews"}', value: 1}
          - {labels: '{alertname="GpufenceInternalError"}', value: 1}
          - {labels: '{alertname="GpufenceCacheStale"}', value: 1}
          - {labels: '{alertname="GpufenceCertificateExpiring"}', value: 1}
          - {labels: '{alertname="GpufenceGpuUnhealthy"}', value: 1}
          - {labels: '{alertname="GpufenceQuotaNearlyFull"}', value: 1}
          - {labels: '{alertname="GpufenceGrantExceeded"}', value: 1}
          - {labels: '{alertname="GpufencePodsWaitingLong"}', value: 1}
          - {labels: '{alertname="GpufenceReleasesFailing"}', value: 1}
          - {labels: '{alertname="GpufenceGangNotStarted"}', value: 1}
          - {labels: '{alertname="GpufencePreemptionBlocked"}', value: 1}
