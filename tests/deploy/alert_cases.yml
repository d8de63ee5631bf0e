# Cases for deploy/alerts.yml, run by `promtool test rules`. Instance "ill" is in trouble; "well" is not.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="toolcell", instance="ill"}', values: 0x60}
      - {series: 'up{job="toolcell", instance="well"}', values: 1x60}
      - {series: 'toolcell_engine_up{instance="ill"}', values: 0x60}
      - {series: 'toolcell_engine_up{instance="well"}', values: 1x60}
      - {series: 'toolcell_store_writable{instance="ill"}', values: 0x60}
      - {series: 'toolcell_store_writable{instance="well"}', values: 1x60}
      - {series: 'toolcell_tools_broken{instance="ill"}', values: 1x60}
      - {series: 'toolcell_tools_broken{instance="well"}', values: 0x60}
      - {series: 'toolcell_config_applied{instance="ill"}', values: 0x60}
      - {series: 'toolcell_config_applied{instance="well"}', values: 1x60}
      - {series: 'toolcell_certificate_expiry_timestamp_seconds{instance="ill"}', values: 86400x60}
      - {series: 'toolcell_certificate_expiry_timestamp_seconds{instance="well"}', values: 2592000x60}
      - {series: 'toolcell_token_expiry_timestamp_seconds{caller="ill"}', values: 86400x60}
      - {series: 'toolcell_token_expiry_timestamp_seconds{caller="well"}', values: 2592000x60}
      - {series: 'toolcell_auth_failures_total{instance="ill"}', values: 0x50 20x10}
      - {series: 'toolcell_auth_failures_total{instance="well"}', values: 0x50 1x10}
      - {series: 'toolcell_approvals_pending{instance="ill"}', values: 2x60}
      - {series: 'toolcell_store_headroom_bytes{instance="ill"}', values: 50000000000-100000000x60}
      - {series: 'toolcell_store_headroom_bytes{instance="well"}', values: 50000000000-1000x60}
      - {series: 'toolcell_telemetry_dropped_total{instance="ill"}', values: 0+1x60}
      - {series: 'toolcell_telemetry_dropped_total{instance="well"}', values: 0x60}
      - {series: 'toolcell_calls_total{instance="ill", toolcell_tool_name="ill", toolcell_outcome="UNAVAILABLE"}', values: 0+5x60}
      - {series: 'toolcell_calls_total{instance="ill", toolcell_tool_name="ill", toolcell_outcome="TIMEOUT"}', values: 0+50x60}
      - {series: 'toolcell_calls_total{instance="well", toolcell_tool_name="well", toolcell_outcome="OK"}', values: 0+50x60}
      - {series: 'toolcell_calls_total{instance="well", toolcell_tool_name="run_python", toolcell_outcome="TOOL_ERROR"}', values: 0+50x60}
      - {series: 'toolcell_pool_takes_total{toolcell_tool_name="ill", result="miss"}', values: 0+60x60}
      - {series: 'toolcell_pool_takes_total{toolcell_tool_name="well", result="miss"}', values: 0+1x60}
      - {series: 'toolcell_pool_takes_total{toolcell_tool_name="well", result="hit"}', values: 0+60x60}
      - {series: 'toolcell_phase_duration_seconds_bucket{instance="ill", toolcell_phase="queue", le="1"}', values: 0x60}
      - {series: 'toolcell_phase_duration_seconds_bucket{instance="ill", toolcell_phase="queue", le="5"}', values: 0+9x60}
      - {series: 'toolcell_phase_duration_seconds_bucket{instance="ill", toolcell_phase="queue", le="+Inf"}', values: 0+9x60}
      - {series: 'toolcell_phase_duration_seconds_bucket{instance="well", toolcell_phase="queue", le="1"}', values: 0+9x60}
      - {series: 'toolcell_phase_duration_seconds_bucket{instance="well", toolcell_phase="queue", le="+Inf"}', values: 0+9x60}
      - {series: 'toolcell_connections_total{toolcell_tool_name="ill", result="refused"}', values: _x50 1x10}
      - {series: 'toolcell_connections_total{toolcell_tool_name="well", result="refused"}', values: 1x60}
      - {series: 'toolcell_retention_behind{instance="ill"}', values: 1x60}
      - {series: 'toolcell_retention_behind{instance="well"}', values: 0x60}
      - {series: 'toolcell_bucket_failing{instance="ill"}', values: 1x60}
      - {series: 'toolcell_bucket_failing{instance="well"}', values: 0x60}
      - {series: 'toolcell_issuer_up{instance="ill"}', values: 0x60}
      - {series: 'toolcell_issuer_up{instance="well"}', values: 1x60}
      - {series: 'toolcell_store_asynchronous{job="ill"}', values: 1x60}
      - {series: 'toolcell_store_asynchronous{job="well"}', values: 0x60}
      - {series: 'toolcell_store_size_bytes{job="near"}', values: 85x60}
      - {series: 'toolcell_store_cap_bytes{job="near"}', values: 100x60}
      - {series: 'toolcell_store_size_bytes{job="full"}', values: 100x60}
      - {series: 'toolcell_store_cap_bytes{job="full"}', values: 100x60}
      - {series: 'toolcell_store_size_bytes{job="well"}', values: 75x60}
      - {series: 'toolcell_store_cap_bytes{job="well"}', values: 100x60}
      - {series: 'toolcell_quota_refusals_total{scope="caller", quota="ill"}', values: 0+1x60}
      - {series: 'toolcell_quota_refusals_total{scope="caller", quota="well"}', values: 0x45 9x15}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ToolcellDown"}', value: 1}
          - {labels: '{alertname="ToolcellEngineDown"}', value: 1}
          - {labels: '{alertname="ToolcellCallsRefused"}', value: 1}
          - {labels: '{alertname="ToolcellLedgerUnwritable"}', value: 1}
          - {labels: '{alertname="ToolcellLedgerDiskLow"}', value: 1}
          - {labels: '{alertname="ToolcellQueueSlow"}', value: 1}
          - {labels: '{alertname="ToolcellPoolRunsDry"}', value: 1}
          - {labels: '{alertname="ToolcellToolFailing"}', value: 1}
          - {labels: '{alertname="ToolcellToolNotServed"}', value: 1}
          - {labels: '{alertname="ToolcellConfigNotApplied"}', value: 1}
          - {labels: '{alertname="ToolcellCertificateExpiring"}', value: 1}
          - {labels: '{alertname="ToolcellTokenExpiring"}', value: 1}
          - {labels: '{alertname="ToolcellAuthFailures"}', value: 1}
          - {labels: '{alertname="ToolcellApprovalsWaiting"}', value: 1}
          - {labels: '{alertname="ToolcellConnectionRefused"}', value: 1}
          - {labels: '{alertname="ToolcellSpansDropped"}', value: 1}
          - {labels: '{alertname="ToolcellStoreNearCap"}', value: 1}
          - {labels: '{alertname="ToolcellStoreFull"}', value: 1}
          - {labels: '{alertname="ToolcellRetentionBehind"}', value: 1}
          - {labels: '{alertname="ToolcellBucketFailing"}', value: 1}
          - {labels: '{alertname="ToolcellReplicationAsynchronous"}', value: 1}
          - {labels: '{alertname="ToolcellQuotaRefusals"}', value: 1}
          - {labels: '{alertname="ToolcellIssuerUnreachable"}', value: 1}
      - expr: |
          ALERTS{instance="well"} or ALERTS{job="well"} or ALERTS{toolcell_tool_name=~"well|run_python"}
          or ALERTS{quota="well", alertstate="firing"}
        eval_time: 60m
        exp_samples: []

  # Only "ill" has become slow. "well" always was, "brief" is still quick, and "once" had one slow call.
  - interval: 1m
    input_series:
      - {series: 'toolcell_tool_duration_seconds_sum{toolcell_tool_name="ill"}', values: 0+1x120 140+20x59}
      - {series: 'toolcell_tool_duration_seconds_count{toolcell_tool_name="ill"}', values: 0+10x180}
      - {series: 'toolcell_tool_duration_seconds_sum{toolcell_tool_name="well"}', values: 0+20x180}
      - {series: 'toolcell_tool_duration_seconds_count{toolcell_tool_name="well"}', values: 0+10x180}
      - {series: 'toolcell_tool_duration_seconds_sum{toolcell_tool_name="brief"}', values: 0+1x120 140+20x59}
      - {series: 'toolcell_tool_duration_seconds_count{toolcell_tool_name="brief"}', values: 0+1000x180}
      - {series: 'toolcell_tool_duration_seconds_sum{toolcell_tool_name="once"}', values: 0+1x166 467+1x13}
      - {series: 'toolcell_tool_duration_seconds_count{toolcell_tool_name="once"}', values: 0+10x180}
    promql_expr_test:
      - expr: count by (alertname, toolcell_tool_name) (ALERTS{alertstate="firing", toolcell_tool_name!=""})
        eval_time: 180m
        exp_samples:
          - {labels: '{alertname="ToolcellToolSlow", toolcell_tool_name="ill"}', value: 1}

  # Prometheus has no target at all.
  - interval: 1m
    alert_rule_test:
      - alertname: ToolcellDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: toolcell, severity: page}
            exp_annotations:
              summary: Toolcell does not answer scrapes.
              runbook_url: docs/guides/production.md#toolcelldown
