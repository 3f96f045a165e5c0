# docs/operations.md has each alert's remedy. Without the operator, `spec` is a rule file as it stands.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: outrider
spec:
  groups:
    - name: outrider
      rules:
        - alert: OutriderDown
          expr: |
            max by (namespace) (up{job="outrider"}) == 0
            or max by (namespace, deployment) (outrider:engine_ready) == 0
            or absent(up{job="outrider"})
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No engine has taken requests for five minutes.
        - alert: OutriderHang
          expr: |
            sum by (namespace, replica, kind) (
              increase(outrider:hang_reports_total{kind=~"stalled|suspended|disconnected"}[10m])
            ) > 0
          labels: {severity: warning}
          annotations:
            summary: "The watchdog found a hang ({{ $labels.kind }}). See /debug/hangs."
        - alert: OutriderDraftCountersDiverge
          # The watchdog's own finding; or, ahead of a long timeout, a rank that stays inside one draft pass.
          expr: |
            sum by (namespace, replica) (increase(outrider:hang_reports_total{kind="diverged"}[10m])) > 0
            or count by (namespace, replica) (
              outrider:rank_draft_passes_begun_total > outrider:rank_draft_passes_ended_total
              and outrider:rank_draft_passes_begun_total == outrider:rank_draft_passes_begun_total offset 1m
            )
          labels: {severity: critical}
          annotations:
            summary: Ranks disagree about a step's draft passes. See /debug/hangs.
        - alert: OutriderRestarts
          expr: sum by (namespace, replica) (increase(outrider:rebuilds_total[30m])) > 2.5
          labels: {severity: warning}
          annotations:
            summary: An engine was rebuilt three times in half an hour.
        - alert: OutriderReplicasReplaced
          # Replicas that were seen lately, beyond the most that there were at one time.
          expr: |
            count by (namespace, deployment) (count_over_time(outrider:engine_ready[1h]))
            > 2 * max_over_time((count by (namespace, deployment) (outrider:engine_ready))[1h:1m])
          labels: {severity: warning}
          annotations:
            summary: Replicas were replaced more often in an hour than one update explains.
        - alert: OutriderAcceptanceCollapsed
          # Beside its own past, since a lookup drafter's usual rate is far below a head's.
          # An adaptive depth soon leaves too few drafts for a rate, so the engine's own finding counts too.
          expr: |
            (
              sum by (namespace, model_name) (rate(vllm:spec_decode_num_accepted_tokens_total[10m]))
              / (sum by (namespace, model_name) (rate(vllm:spec_decode_num_draft_tokens_total[10m])) > 1)
            ) < clamp_min(
              0.5 * sum by (namespace, model_name) (rate(vllm:spec_decode_num_accepted_tokens_total[6h]))
              / sum by (namespace, model_name) (rate(vllm:spec_decode_num_draft_tokens_total[6h])),
              0.05
            )
            or max by (namespace, model_name) (outrider:draft_acceptance_collapsed) == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Drafts are accepted at under half their usual rate, or under 5%.
        - alert: OutriderKvPressure
          expr: |
            max by (namespace, replica) (
              avg_over_time(vllm:kv_cache_usage_perc[5m]) > 0.9 or rate(vllm:num_preemptions_total[5m]) > 0.1
            )
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A KV cache is nearly full, or requests are preempted.
        - alert: OutriderTransfersFail
          expr: |
            sum by (namespace, replica) (
              increase(vllm:nixl_num_failed_transfers_total[10m]) + increase(vllm:nixl_num_kv_expired_reqs_total[10m])
            ) > 5
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: KV transfers fail, or their leases run out.
        - alert: OutriderRequestsRefused
          # A path that is no route comes from a scanner as often as from a client.
          expr: |
            sum by (namespace, code) (rate(outrider:refused_requests_total{handler!="none"}[5m]))
            / on (namespace) group_left
            sum by (namespace) (rate(http_requests_total{job="outrider", handler!="none"}[5m]))
            > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Over 5% of requests get a {{ $labels.code }}. The log's `Request refused` lines say why."
        - alert: OutriderConfigRefused
          expr: max by (namespace, deployment) (outrider:user_config_refused) == 1
          labels: {severity: critical}
          annotations:
            summary: The user_config is invalid. Replicas keep the last good one, and no new replica can start.
