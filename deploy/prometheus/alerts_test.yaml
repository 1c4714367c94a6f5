rule_files: [alerts.yaml]

tests:
  - name: healthy proxy with old failures fires no alert
    interval: 1m
    input_series:
      - {series: 'up{job="recovery-proxy"}', values: 1+0x60}
      - {series: 'recovery_requests_total{model="m",outcome="clean"}', values: 0+100x60}
      - {series: 'recovery_requests_total{model="m",outcome="exhausted"}', values: 0+1x60}
      - {series: 'recovery_breaker_open{model="m"}', values: 0+0x60}
      - {series: 'recovery_gate_depth{model="m"}', values: 2+0x60}
      - {series: 'recovery_extra_tokens_total{model="m"}', values: 0+1000x60}
      - {series: 'recovery_causes_total{model="m",category="quota"}', values: 3+0x60}
      - {series: 'recovery_stops_total{reason="proxy_error"}', values: 1+0x60}
      - {series: 'recovery_failed_requests_total{model="m"}', values: 0+3x60}
      - {series: 'recovery_reload_failed', values: 1+0x30 0+0x29}
      - {series: 'recovery_stops_total{reason="deliberate_limit"}', values: 0+50x60}
      - {series: 'recovery_stops_total{reason="proxy_refused"}', values: 0+1x60}
      - {series: 'recovery_attempts_total', values: 0+110x60}
      - {series: 'recovery_causes_total{model="m",category="auth"}', values: 0+0x54 1+0x5}
      - {series: 'recovery_causes_total{model="other",category="model_unavailable"}', values: 0+1x60}
      - {series: 'recovery_causes_total{model="m",category="bad_reply"}', values: 0+1x60}
      - {series: 'recovery_actions_total{model="m",action="hedge"}', values: 0+4x60}
      - {series: 'recovery_extra_cost_usd{model="m"}', values: 500+0.1x60}
      # The proxy restarts after a cheaper fallback made the extra cost negative.
      - {series: 'recovery_extra_cost_usd{model="expensive"}', values: -90+0x30 0+0x29}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}

  - name: persistent failures fire every alert
    interval: 1m
    input_series:
      - {series: 'up{job="recovery-proxy"}', values: 0+0x60}
      - {series: 'recovery_requests_total{model="m",outcome="clean"}', values: 0+90x60}
      - {series: 'recovery_requests_total{model="m",outcome="exhausted"}', values: 0+10x60}
      - {series: 'recovery_breaker_open{model="m"}', values: 1+0x60}
      - {series: 'recovery_gate_depth{model="m"}', values: 20+0x60}
      - {series: 'recovery_extra_tokens_total{model="m"}', values: 0+100000x60}
      - {series: 'recovery_causes_total{model="m",category="quota"}', values: 1+1x60}
      - {series: 'recovery_stops_total{reason="proxy_error"}', values: 1+1x60}
      - {series: 'recovery_failed_requests_total{model="m"}', values: 0+20x60}
      - {series: 'recovery_reload_failed', values: 1+0x60}
      - {series: 'recovery_stops_total{reason="proxy_refused"}', values: 0+10x60}
      - {series: 'recovery_attempts_total', values: 0+150x60}
      - {series: 'recovery_causes_total{model="m",category="auth"}', values: 0+1x60}
      - {series: 'recovery_causes_total{model="m",category="model_unavailable"}', values: 0+1x60}
      - {series: 'recovery_causes_total{model="m",category="bad_reply"}', values: 0+15x60}
      - {series: 'recovery_actions_total{model="m",action="hedge"}', values: 0+10x60}
      - {series: 'recovery_extra_cost_usd{model="m"}', values: 0+0.5x60}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples: [{value: 15}]
    alert_rule_test:
      - alertname: RecoveryProxyExhausted
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations: {summary: 10% of requests for m fail despite recovery.}
      - alertname: RecoveryProxyExtraCost
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Recovery added $30.00 to the bill in an hour.}

  - name: first event of a series and missing scrape target fire alerts
    interval: 1m
    input_series:
      - {series: 'recovery_causes_total{model="m",category="quota"}', values: _x30 1+0x30}
      - {series: 'recovery_stops_total{reason="proxy_error"}', values: _x30 1+0x30}
      - {series: 'recovery_causes_total{model="m",category="model_unavailable"}', values: _x30 1+0x30}
      - {series: 'recovery_extra_cost_usd{model="m"}', values: _x30 25+0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="RecoveryProxyDown"}', value: 1}
          - {labels: '{alertname="RecoveryProxyQuotaSpent"}', value: 1}
          - {labels: '{alertname="RecoveryProxyInternalError"}', value: 1}
          - {labels: '{alertname="RecoveryProxyModelUnavailable"}', value: 1}
          - {labels: '{alertname="RecoveryProxyExtraCost"}', value: 1}
