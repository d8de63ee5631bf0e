# Prometheus alert rules for Toolcell. Tune the thresholds to your own traffic, and put the address
# of your copy of the docs before each runbook_url.
groups:
  - name: toolcell
    rules:
      - alert: ToolcellDown
        expr: up{job="toolcell"} == 0 or absent(up{job="toolcell"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: '{{ or $labels.instance "Toolcell" }} does not answer scrapes.'
          runbook_url: docs/guides/production.md#toolcelldown

      - alert: ToolcellEngineDown
        expr: toolcell_engine_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot start sandboxes. Run `toolcell doctor` there."
          runbook_url: docs/guides/production.md#toolcellenginedown

      - alert: ToolcellCallsRefused
        expr: |
          sum by (instance) (rate(toolcell_calls_total{toolcell_outcome=~"UNAVAILABLE|INTERNAL|UNKNOWN"}[5m]))
            / sum by (instance) (rate(toolcell_calls_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Over 1% of calls on {{ $labels.instance }} fail through the runtime, its engine or its ledger."
          runbook_url: docs/guides/production.md#toolcellcallsrefused

      - alert: ToolcellLedgerUnwritable
        expr: toolcell_store_writable == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot write its ledger, so it refuses every call."
          runbook_url: docs/guides/production.md#toolcellledgerunwritable

      - alert: ToolcellLedgerDiskLow
        expr: toolcell_store_headroom_bytes < 1e9 or predict_linear(toolcell_store_headroom_bytes[6h], 86400) < 0
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "The ledger's disk on {{ $labels.instance }} is filling. Once it is full, every call is refused."
          runbook_url: docs/guides/production.md#toolcellledgerdisklow

      - alert: ToolcellStoreNearCap
        expr: max by (job) (toolcell_store_size_bytes / toolcell_store_cap_bytes) > 0.8 < 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The store is at {{ $value | humanizePercentage }} of quotas.store_mib."
          runbook_url: docs/guides/production.md#toolcellstorenearcap

      - alert: ToolcellStoreFull
        expr: max by (job) (toolcell_store_size_bytes / toolcell_store_cap_bytes) >= 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "The store has reached quotas.store_mib, so new calls are refused."
          runbook_url: docs/guides/production.md#toolcellstorefull

      - alert: ToolcellRetentionBehind
        expr: toolcell_retention_behind == 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} cannot erase or archive data that is due. `toolcell status` says why."
          runbook_url: docs/guides/production.md#toolcellretentionbehind

      - alert: ToolcellBucketFailing
        expr: toolcell_bucket_failing == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot use its bucket, so calls with files fail."
          runbook_url: docs/guides/production.md#toolcellbucketfailing

      - alert: ToolcellReplicationAsynchronous
        expr: max by (job) (toolcell_store_asynchronous) == 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "A failover of PostgreSQL could lose the records of answered calls."
          runbook_url: docs/guides/production.md#toolcellreplicationasynchronous

      - alert: ToolcellQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (instance, le) (rate(toolcell_phase_duration_seconds_bucket{toolcell_phase="queue"}[5m]))
          ) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Calls on {{ $labels.instance }} wait over a second for their turn. Add capacity."
          runbook_url: docs/guides/production.md#toolcellqueueslow

      - alert: ToolcellPoolRunsDry
        expr: |
          sum by (toolcell_tool_name) (rate(toolcell_pool_takes_total{result="miss"}[15m]))
            / sum by (toolcell_tool_name) (rate(toolcell_pool_takes_total[15m])) > 0.25
          and sum by (toolcell_tool_name) (rate(toolcell_pool_takes_total[15m])) > 0.1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Over 25% of {{ $labels.toolcell_tool_name }} calls wait for a container. Raise its min_warm."
          runbook_url: docs/guides/production.md#toolcellpoolrunsdry

      - alert: ToolcellToolSlow
        # The mean running time is over 0.5 s, and three times that of the day before the last hour.
        expr: |
          sum by (toolcell_tool_name) (rate(toolcell_tool_duration_seconds_sum{
            toolcell_tool_name!~"run_python.*|run_script|run_shell"}[15m]))
            / sum by (toolcell_tool_name) (rate(toolcell_tool_duration_seconds_count[15m])) > 0.5
          > 3 * sum by (toolcell_tool_name) (rate(toolcell_tool_duration_seconds_sum[1d] offset 1h))
            / sum by (toolcell_tool_name) (rate(toolcell_tool_duration_seconds_count[1d] offset 1h))
        for: 20m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.toolcell_tool_name }} takes {{ $value | humanizeDuration }} a call, over three times its usual time."
          runbook_url: docs/guides/production.md#toolcelltoolslow

      - alert: ToolcellToolFailing
        expr: |
          sum by (toolcell_tool_name) (rate(toolcell_calls_total{
            toolcell_tool_name!~"run_python.*|run_script|run_shell",
            toolcell_outcome=~"TOOL_ERROR|INVALID_RESULT|TIMEOUT|OUT_OF_MEMORY|OUTPUT_LIMIT"}[15m]))
            / sum by (toolcell_tool_name) (rate(toolcell_calls_total[15m])) > 0.5
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Most calls of {{ $labels.toolcell_tool_name }} fail."
          runbook_url: docs/guides/production.md#toolcelltoolfailing

      - alert: ToolcellToolNotServed
        expr: toolcell_tools_broken > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "A tool is not served on {{ $labels.instance }}. `toolcell status` says why."
          runbook_url: docs/guides/production.md#toolcelltoolnotserved

      - alert: ToolcellConfigNotApplied
        expr: toolcell_config_applied == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "A change of configuration, perhaps a new deny rule, is not in force on {{ $labels.instance }}. `toolcell status` says why."
          runbook_url: docs/guides/production.md#toolcellconfignotapplied

      - alert: ToolcellQuotaRefusals
        expr: sum by (scope, quota) (rate(toolcell_quota_refusals_total{scope!="store"}[10m])) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "Requests keep being refused for the {{ $labels.scope }} quota {{ $labels.quota }}."
          runbook_url: docs/guides/production.md#toolcellquotarefusals

      - alert: ToolcellIssuerUnreachable
        expr: toolcell_issuer_up == 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} cannot fetch the keys of {{ $labels.issuer }}."
          runbook_url: docs/guides/production.md#toolcellissuerunreachable

      # Shorten the two weeks if your certificates or tokens are issued for less than that.
      - alert: ToolcellCertificateExpiring
        expr: toolcell_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: ticket}
        annotations:
          summary: "A certificate in server.{{ $labels.setting }} on {{ $labels.instance }} expires within two weeks, or has expired."
          runbook_url: docs/guides/production.md#toolcellcertificateexpiring

      - alert: ToolcellTokenExpiring
        expr: min by (caller) (toolcell_token_expiry_timestamp_seconds) - time() < 14 * 86400
        labels: {severity: ticket}
        annotations:
          summary: "A token of {{ $labels.caller }} expires within two weeks. Replace it with `toolcell tokens rotate`."
          runbook_url: docs/guides/production.md#toolcelltokenexpiring

      - alert: ToolcellAuthFailures
        expr: increase(toolcell_auth_failures_total[15m]) > 10
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} refuses requests as {{ $labels.reason }}. Its log names the peers."
          runbook_url: docs/guides/production.md#toolcellauthfailures

      - alert: ToolcellApprovalsWaiting
        expr: max(toolcell_approvals_pending) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "Calls have been waiting for approval for half an hour."
          runbook_url: docs/guides/production.md#toolcellapprovalswaiting

      # A series is born with its first refusal already counted, which increase() alone would miss.
      - alert: ToolcellConnectionRefused
        expr: |
          increase(toolcell_connections_total{result="refused"}[15m]) > 0
          or (toolcell_connections_total{result="refused"} unless toolcell_connections_total offset 15m)
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.toolcell_tool_name }} tried to reach something that it was not granted."
          runbook_url: docs/guides/production.md#toolcellconnectionrefused

      - alert: ToolcellSpansDropped
        expr: increase(toolcell_telemetry_dropped_total[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} could not keep some spans. The ledger is not affected."
          runbook_url: docs/guides/production.md#toolcellspansdropped
