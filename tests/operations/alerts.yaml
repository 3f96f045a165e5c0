# For `promtool test rules`. Each case names all the alerts that fire, so it also shows that no other does.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: a server that stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x5 0x20}
    promql_expr_test:
      - expr: &firing count by (alertname, replica) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="OutriderDown"}', value: 1}
  - name: a target that is gone
    interval: 1m
    input_series:
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="OutriderDown"}', value: 1}
  - name: one engine is down, and then both
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'outrider:engine_ready{replica="a"}', values: 0x30}
      - {series: 'outrider:engine_ready{replica="b"}', values: 1x10 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - {labels: '{alertname="OutriderDown"}', value: 1}
  - name: a stall is a hang, and a death is not
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'outrider:hang_reports_total{replica="a", kind="stalled"}', values: 0x5 1x30}
      - {series: 'outrider:hang_reports_total{replica="b", kind="died"}', values: 0x5 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="OutriderHang", replica="a"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples: []
  - name: the watchdog finds a skipped pass
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'outrider:hang_reports_total{replica="a", kind="diverged"}', values: 0x5 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="OutriderDraftCountersDiverge", replica="a"}', value: 1}
  - name: one rank stays inside a pass, and one is busy
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'outrider:rank_draft_passes_begun_total{replica="a"}', values: 1+100x4 500x10}
      - {series: 'outrider:rank_draft_passes_ended_total{replica="a"}', values: 0+100x4 499x10}
      - {series: 'outrider:rank_draft_passes_begun_total{replica="b"}', values: 1+100x15}
      - {series: 'outrider:rank_draft_passes_ended_total{replica="b"}', values: 0+100x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="OutriderDraftCountersDiverge", replica="a"}', value: 1}
  - name: three rebuilds, beside two
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'outrider:rebuilds_total{replica="a"}', values: 0x30 1x5 2x5 3x40}
      - {series: 'outrider:rebuilds_total{replica="b"}', values: 0x30 1x5 2x45}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples: []
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="OutriderRestarts", replica="a"}', value: 1}
      - expr: *firing
        eval_time: 75m
        exp_samples: []
  - name: one replacement, and then a second
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'outrider:engine_ready{replica="a"}', values: 1x10 stale}
      - {series: 'outrider:engine_ready{replica="b"}', values: _x11 1x10 stale}
      - {series: 'outrider:engine_ready{replica="c"}', values: _x22 1x80}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="OutriderReplicasReplaced"}', value: 1}
      - expr: *firing
        eval_time: 95m
        exp_samples: []
  - name: acceptance falls from 80% to 20%
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'vllm:spec_decode_num_draft_tokens_total', values: 0+1000x300}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total', values: 0+800x200 160200+200x99}
    promql_expr_test:
      - expr: *firing
        eval_time: 199m
        exp_samples: []
      - expr: *firing
        eval_time: 225m
        exp_samples:
          - {labels: '{alertname="OutriderAcceptanceCollapsed"}', value: 1}
  - name: a steady 20% is no collapse
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'vllm:spec_decode_num_draft_tokens_total', values: 0+1000x60}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total', values: 0+200x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 50m
        exp_samples: []
  - name: a head that never worked
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'vllm:spec_decode_num_draft_tokens_total', values: 0+1000x60}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total', values: 0+10x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OutriderAcceptanceCollapsed"}', value: 1}
  - name: too few drafts to judge
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'vllm:spec_decode_num_draft_tokens_total', values: 0+10x60}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total', values: 0x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 50m
        exp_samples: []
  - name: an engine that has stopped drafting, since nothing was accepted
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'outrider:draft_acceptance_collapsed{replica="a"}', values: 0x20 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="OutriderAcceptanceCollapsed"}', value: 1}
  - name: a full cache, preemptions, and a short peak
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'vllm:kv_cache_usage_perc{replica="a"}', values: 0.95x30}
      - {series: 'vllm:num_preemptions_total{replica="b"}', values: 0+30x30}
      - {series: 'vllm:kv_cache_usage_perc{replica="c"}', values: 0.5x8 1x5 0.5x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OutriderKvPressure", replica="a"}', value: 1}
          - {labels: '{alertname="OutriderKvPressure", replica="b"}', value: 1}
  - name: transfers that keep failing, beside one lapse
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'vllm:nixl_num_failed_transfers_total{replica="a"}', values: 0+2x30}
      - {series: 'vllm:nixl_num_kv_expired_reqs_total{replica="a"}', values: 0x30}
      - {series: 'vllm:nixl_num_failed_transfers_total{replica="b"}', values: 0x30}
      - {series: 'vllm:nixl_num_kv_expired_reqs_total{replica="b"}', values: 0x5 1x25}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="OutriderTransfersFail", replica="a"}', value: 1}
  - name: a user_config is refused, and corrected
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'outrider:user_config_refused{replica="a"}', values: 0x2 1x2 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="OutriderConfigRefused"}', value: 1}
      - expr: *firing
        eval_time: 8m
        exp_samples: []
  - name: a tenth of the requests get a 429, until it passes
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'http_requests_total{job="outrider", replica="a", handler="/v1/responses", status="2xx"}', values: 0+500x40}
      - {series: 'http_requests_total{job="outrider", replica="b", handler="/v1/responses", status="2xx"}', values: 0+390x40}
      - {series: 'http_requests_total{job="outrider", replica="b", handler="/v1/responses", status="4xx"}', values: 0+110x20 2210+10x19}
      - {series: 'outrider:refused_requests_total{replica="b", handler="/v1/responses", code="429"}', values: 0+100x20 2000x19}
      - {series: 'outrider:refused_requests_total{replica="b", handler="/v1/responses", code="400"}', values: 0+10x40}
      - {series: 'http_requests_total{job="another", handler="/", status="2xx"}', values: 0+90000x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: []
      - expr: count by (alertname, code) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="OutriderRequestsRefused", code="429"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples: []
  - name: a scanner asks for paths that do not exist
    interval: 1m
    input_series:
      - {series: 'up{job="outrider"}', values: 1x400}
      - {series: 'http_requests_total{job="outrider", handler="/v1/responses", status="2xx"}', values: 0+10x30}
      - {series: 'http_requests_total{job="outrider", handler="none", status="4xx"}', values: 0+500x30}
      - {series: 'outrider:refused_requests_total{handler="none", code="404"}', values: 0+500x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: []
