# The thresholds that need many minutes of data. tests/alerts has the other alerts.
# Run with `promtool test rules deploy/prometheus/tests/*.yml`. Rank 0 is on node a, and rank 1 on node b.
rule_files: [../rules.yml]
evaluation_interval: 15s

tests:
  - name: "TrainingPaused is silent while the job runs"
    interval: 15s
    input_series:
      - &world {series: 'fr_world_size{run="r", attempt="0", agent="a"}', values: 2x80}
      - &runs_0 {series: 'fr_rank_state{run="r", attempt="0", rank="0", agent="a", host="a", state="running"}', values: 1x80}
      - &runs_1 {series: 'fr_rank_state{run="r", attempt="0", rank="1", agent="b", host="b", state="running"}', values: 1x80}
      - {series: 'fr_rank_quiet_seconds{run="r", attempt="0", rank="0"}', values: 0x80}
      - &quiet_1 {series: 'fr_rank_quiet_seconds{run="r", attempt="0", rank="1"}', values: 0+15x80}
    alert_rule_test:
      - {eval_time: 17m, alertname: TrainingPaused, exp_alerts: []}

  - name: "TrainingPaused fires after a quarter of an hour"
    interval: 15s
    input_series: [
      *world, *runs_0, *runs_1, *quiet_1,
      &quiet_0 {series: 'fr_rank_quiet_seconds{run="r", attempt="0", rank="0"}', values: 0+15x80},
    ]
    alert_rule_test:
      - {eval_time: 14m, alertname: TrainingPaused, exp_alerts: []}
      - eval_time: 17m
        alertname: TrainingPaused
        exp_alerts:
          - exp_labels: {run: r, attempt: "0", severity: warning}
            exp_annotations:
              summary: "r has made no progress for 17m 0s"
              description: "No rank is in a collective, so none is waiting for another."
              dashboard_url: "http://localhost:3000/d/fr-otel-run?var-run=r&var-attempt=0&from=15000&to=1020000"
              runbook_url: http://localhost:3000/d/fr-otel-runbooks?viewPanel=14

  - name: "TrainingPaused ignores an announced wait"
    interval: 15s
    input_series: [
      *world, *runs_0, *runs_1, *quiet_0, *quiet_1,
      &excused_1 {series: 'fr_rank_excuse_remaining_seconds{run="r", attempt="0", rank="1", agent="b", kind="expected_wait", reason="save"}', values: 2000-15x80},
    ]
    alert_rule_test:
      - {eval_time: 17m, alertname: TrainingPaused, exp_alerts: []}

  - name: "TrainingWaitCounterStuck is silent on short waits"
    interval: 15s
    input_series: [
      *world, *runs_0, *runs_1,
      {series: 'fr_wait_counter_active_seconds{run="r", attempt="0", rank="1", counter="TCPStore__get"}', values: 2x80},
      {series: 'fr_wait_counter_active{run="r", attempt="0", rank="1", counter="TCPStore__get"}', values: 1x80},
      {series: 'fr_wait_counter_calls_total{run="r", attempt="0", rank="1", counter="TCPStore__get"}', values: 9+5x80},
    ]
    alert_rule_test:
      - {eval_time: 12m, alertname: TrainingWaitCounterStuck, exp_alerts: []}

  - name: "TrainingWaitCounterStuck fires after ten minutes in one wait"
    interval: 15s
    input_series: [
      *world, *runs_0, *runs_1, *quiet_1,
      {series: 'fr_wait_counter_active_seconds{run="r", attempt="0", rank="1", counter="TCPStore__get"}', values: 0+15x80},
      {series: 'fr_wait_counter_active{run="r", attempt="0", rank="1", counter="TCPStore__get"}', values: 1x80},
      {series: 'fr_wait_counter_calls_total{run="r", attempt="0", rank="1", counter="TCPStore__get"}', values: 9x80},
    ]
    alert_rule_test:
      - {eval_time: 9m, alertname: TrainingWaitCounterStuck, exp_alerts: []}
      - eval_time: 12m
        alertname: TrainingWaitCounterStuck
        exp_alerts:
          - exp_labels: {run: r, attempt: "0", severity: warning, rank: "1", host: b, counter: TCPStore__get}
            exp_annotations:
              summary: "r: rank 1 on b is stuck in TCPStore__get"
              description: "The wait counter has been active for 12m 0s."
              dashboard_url: "http://localhost:3000/d/fr-otel-run?var-run=r&var-attempt=0&from=-285000&to=720000"
              runbook_url: http://localhost:3000/d/fr-otel-runbooks?viewPanel=15

  - name: "TrainingWaitCounterStuck ignores counters that span a thread's life, known or not"
    interval: 15s
    input_series: [
      *world, *runs_0, *runs_1,
      {series: 'fr_rank_quiet_seconds{run="r", attempt="0", rank="1"}', values: 0x80},
      {series: 'fr_wait_counter_active_seconds{run="r", attempt="0", rank="1", counter="ProcessGroupNCCL__Watchdog__run"}', values: 0+15x80},
      {series: 'fr_wait_counter_active{run="r", attempt="0", rank="1", counter="ProcessGroupNCCL__Watchdog__run"}', values: 1x80},
      {series: 'fr_wait_counter_calls_total{run="r", attempt="0", rank="1", counter="ProcessGroupNCCL__Watchdog__run"}', values: 3x80},
      {series: 'fr_wait_counter_active_seconds{run="r", attempt="0", rank="1", counter="some_loop"}', values: 0+15x80},
      {series: 'fr_wait_counter_active{run="r", attempt="0", rank="1", counter="some_loop"}', values: 1x80},
      {series: 'fr_wait_counter_calls_total{run="r", attempt="0", rank="1", counter="some_loop"}', values: 1x80},
    ]
    alert_rule_test:
      - {eval_time: 12m, alertname: TrainingWaitCounterStuck, exp_alerts: []}

  - name: "TrainingExporterLosingData is silent when nothing is lost"
    interval: 15s
    input_series: [
      *world, *runs_0, *runs_1,
      {series: 'fr_records_lost_total{run="r", attempt="0", rank="1"}', values: 0x80},
    ]
    alert_rule_test:
      - {eval_time: 7m, alertname: TrainingExporterLosingData, exp_alerts: []}

  - name: "TrainingExporterLosingData fires when records keep being lost"
    interval: 15s
    input_series: [
      *world, *runs_0, *runs_1,
      {series: 'fr_records_lost_total{run="r", attempt="0", rank="1"}', values: 0+9x80},
    ]
    alert_rule_test:
      - eval_time: 7m
        alertname: TrainingExporterLosingData
        exp_alerts:
          - exp_labels: {run: r, attempt: "0", severity: warning, loss: records}
            exp_annotations:
              summary: "r: fr-otel keeps losing data (records)"
              description: "The job is not affected, but what is known of it is incomplete."
              dashboard_url: "http://localhost:3000/d/fr-otel-run?var-run=r&var-attempt=0&from=-885000&to=420000"
              runbook_url: http://localhost:3000/d/fr-otel-runbooks?viewPanel=17

  - name: "TrainingExporterLosingData ignores one burst, and spans for which there never was a receiver"
    interval: 15s
    input_series: [
      *world, *runs_0, *runs_1,
      {series: 'fr_records_lost_total{run="r", attempt="0", rank="1"}', values: 0x3 500x76},
      {series: 'fr_export_dropped_total{run="r", attempt="0", agent="a", signal="traces"}', values: 0+9x80},
      {series: 'fr_exported_total{run="r", attempt="0", agent="a", signal="traces"}', values: 0x80},
    ]
    alert_rule_test:
      - {eval_time: 330s, alertname: TrainingExporterLosingData, exp_alerts: []}
      - {eval_time: 7m, alertname: TrainingExporterLosingData, exp_alerts: []}
