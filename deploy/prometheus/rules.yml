# More alerts for jobs that run with fr-otel, to load beside alerts.yml. See docs/alerts.md.
#
# The first four are the default alerts again, split by verdict. The others are plain thresholds on the agents'
# metrics. No rule keeps state or reads another's result. alerts.yml explains the idioms.
groups:
  - name: fr-otel
    interval: 15s
    rules:
      - alert: TrainingRankBlocking
        expr: |
          max by (
            cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
          ) (topk by (run, attempt, rank) (1, label_replace(
            last_over_time(fr_job_state{severity="critical", verdict=~"absent|unresponsive", rank!=""}[3m]) > 0, "pod", "$1", "pod_name", "(.*)"
          )))
          unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
            < on (run) group_left max by (run) (min by (run, attempt) (last_over_time(fr_attempt_start_time_seconds[15m])))
        labels: &culprit
          severity: critical
          place: ""
          advice: ""
          step: ""
          waiting: ""
          trace_id: ""
        annotations: &blocking
          summary: "{{ $labels.run }}: rank {{ $labels.rank }} on {{ $labels.host }} holds the job up"
          description: The others wait for it{{ with $labels.place }}, and it is in {{ . }}{{ end }}.
          impact: &impact >-
            Since {{ $value | printf "%.0f" | humanizeTimestamp }}{{ with $labels.step }}, at step {{ . }}{{ end }}.
            {{- range printf "max(last_over_time(fr_world_size{run=%q, attempt=%q}[10m]))" $labels.run $labels.attempt | query }}
            The job has {{ value . | printf "%.0f" }} ranks (GPUs){{ with $labels.waiting }}, and {{ . }} of them wait{{ end }}.{{ end }}
            {{- with $labels.owner }} Its owner is {{ . }}.{{ end }}
          advice: "{{ $labels.advice }}"
          trace_url: '{{ with $labels.trace_id }}{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-trace?var-trace_id={{ . }}{{ end }}'
          dashboard_url: &dashboard >-
            {{ or $externalLabels.grafana_url "http://localhost:3000" -}}
            /d/fr-otel-run?var-run={{ urlquery $labels.run }}{{ with $labels.attempt }}&var-attempt={{ urlquery . }}{{ end -}}
            &from={{ range printf "(min(ALERTS_FOR_STATE{run=%q}) or vector(time())) - 900" $labels.run | query }}{{ value . | printf "%.0f000" }}{{ end -}}
            &to={{ range query "vector(time())" }}{{ value . | printf "%.0f000" }}{{ end }}
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=7'

      # The wait gives a launcher time to restart the job.
      - alert: TrainingRankCrashed
        expr: |
          max by (
            cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
          ) (topk by (run, attempt, rank) (1, label_replace(
            last_over_time(fr_job_state{state="crashed", verdict!="mismatch"}[10m]) > 0, "pod", "$1", "pod_name", "(.*)"
          )))
          unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
            < on (run) group_left max by (run) (min by (run, attempt) (last_over_time(fr_attempt_start_time_seconds[15m])))
        for: 30s
        labels:
          <<: *culprit
          severity: '{{ if match "^(machine|network)$" $labels.domain }}critical{{ else }}warning{{ end }}'
        annotations:
          <<: *blocking
          summary: >-
            {{ $labels.run }}: {{ with $labels.rank }}rank {{ . }} on {{ $labels.host }}{{ else }}the job{{ end }} crashed
          description: "The cause is {{ $labels.cause }} (domain: {{ $labels.domain }})."
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=8'

      # The job may hang of it or die of it.
      - alert: TrainingCollectiveMismatch
        expr: |
          max by (
            cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
          ) (topk by (run, attempt, rank) (1, label_replace(
            last_over_time(fr_job_state{verdict="mismatch"}[3m]) > 0, "pod", "$1", "pod_name", "(.*)"
          )))
          unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
            < on (run) group_left max by (run) (min by (run, attempt) (last_over_time(fr_attempt_start_time_seconds[15m])))
        labels: *culprit
        annotations:
          <<: *blocking
          summary: >-
            {{ $labels.run }}: {{ with $labels.rank }}rank {{ . }} on {{ $labels.host }} disagrees with the
            others{{ else }}ranks disagree{{ end }} on a collective
          description: The op, its size or its dtype differs. The job's log shows each side.
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=9'

      - alert: TrainingStraggler
        expr: |
          max by (
            cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
          ) (topk by (run, attempt, rank) (1, label_replace(
            last_over_time(fr_job_state{state="slow"}[150s]) > 0, "pod", "$1", "pod_name", "(.*)"
          )))
          unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
        for: 90s
        labels:
          <<: *culprit
          severity: warning
        annotations:
          <<: *blocking
          summary: "{{ $labels.run }}: rank {{ $labels.rank }} on {{ $labels.host }} slows the job down"
          description: It keeps coming last, and the others wait for it in every step.
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=13'

      # A send is left out, since it stays open after its receiver has finished until the sender asks about it.
      - alert: TrainingCollectiveStuck
        expr: |
          max by (cluster, namespace, owner, run, attempt) (fr_pending_op_seconds{idle="false", op!="send"})
          > on (run, attempt) group_left max by (run, attempt) (fr_stall_threshold_seconds)
          unless on (run, attempt) (fr_rank_excuse_remaining_seconds > 0 or fr_job_state{state="starting"} > 0)
        labels:
          severity: warning
        annotations: &stuck
          summary: "{{ $labels.run }} is stuck"
          description: >-
            Ranks have waited {{ printf "%.0f" $value }} s
            {{- range printf "topk(1, fr_pending_op_seconds{run=%q, attempt=%q, idle='false', op!='send'})" $labels.run $labels.attempt | query }}
            in {{ label "op" . }}{{ end }}.
          trace_url: >-
            {{ range printf "topk(1, fr_pending_op_trace_info{run=%q, attempt=%q} > 0)" $labels.run $labels.attempt | query }}
            {{- or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-trace?var-trace_id={{ label "trace_id" . }}{{ end }}
          dashboard_url: *dashboard
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=10'
      - alert: TrainingCollectiveStuck
        expr: |
          max by (cluster, namespace, owner, run, attempt) (
            fr_pending_op_seconds{idle="false", op!="send"} > ignoring (idle) (fr_pending_op_timeout_seconds > 0) / 2
          )
          unless on (run, attempt) fr_rank_excuse_remaining_seconds > 0
        labels:
          severity: critical
        annotations:
          <<: *stuck
          summary: "{{ $labels.run }} is stuck, and half of its timeout has passed"

      # Only agents whose heartbeat moves count, since pushed series linger. A node that has ended is not missed.
      - alert: TrainingRanksMissing
        expr: |
          max by (cluster, namespace, owner, run, attempt) (fr_world_size)
          - on (run, attempt) group_left count by (run, attempt) (group by (run, attempt, rank) (
            fr_rank_state > 0 and on (run, attempt, agent) changes(fr_agent_heartbeat_time_seconds[150s]) > 0
          )) > 0
          unless on (run, attempt) (fr_job_state{state="starting"} > 0 or last_over_time(fr_attempt_end_time_seconds[6h]))
        for: 90s
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: {{ $value }} of its ranks do not report"
          description: Their node is lost, or its metrics do not arrive.
          dashboard_url: *dashboard
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=11'

      - alert: TrainingRankUnresponsive
        expr: |
          group by (cluster, namespace, owner, run, attempt, rank, host, pod) (fr_rank_state{state=~"silent|stopped"} > 0)
          and on (run, attempt, rank) (fr_verdict_culprit_info > 0 or fr_rank_data_age_seconds > 300)
          unless on (run, attempt, rank) fr_rank_excuse_remaining_seconds > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: rank {{ $labels.rank }} on {{ $labels.host }} does not answer"
          description: Its process lives, but it is stopped or one of its threads holds the GIL.
          dashboard_url: *dashboard
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=12'

      - alert: TrainingPaused
        expr: |
          min by (cluster, namespace, owner, run, attempt) (fr_rank_quiet_seconds unless on (run, attempt, rank) fr_rank_end_time_seconds) > 900
          and on (run, attempt) fr_world_size > 1
          unless on (run, attempt) (
            fr_pending_op_seconds{idle="false"} > 0 or fr_rank_excuse_remaining_seconds > 0 or fr_rank_blind_spot{kind="recorder"} > 0
          )
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has made no progress for {{ humanizeDuration $value }}"
          description: No rank is in a collective, so none is waiting for another.
          dashboard_url: *dashboard
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=14'

      # Left out: torch's counters that span a thread's or a pool's life, and any first wait that began
      # before the rank's last progress, since it may be of that kind too.
      - alert: TrainingWaitCounterStuck
        expr: |
          max by (cluster, namespace, owner, run, attempt, rank, pod, counter) (
            fr_wait_counter_active_seconds{counter!~".*(Watchdog__run|HeartbeatMonitor__runLoop|subproc_pool[.](running|quiesced))"} > 600
            unless (
              fr_wait_counter_calls_total <= fr_wait_counter_active
              and fr_wait_counter_active_seconds > ignoring (counter) group_left fr_rank_quiet_seconds + 5
            )
          )
          * on (run, attempt, rank) group_left (host) topk by (run, attempt, rank) (1, fr_rank_state > 0)
          unless on (run, attempt) fr_rank_excuse_remaining_seconds > 0
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: rank {{ $labels.rank }} on {{ $labels.host }} is stuck in {{ $labels.counter }}"
          description: "The wait counter has been active for {{ humanizeDuration $value }}."
          dashboard_url: *dashboard
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=15'

      # No heartbeat of the attempt has moved for 150 s, none told of an ending, and no attempt has started since.
      - alert: TrainingExporterStale
        expr: |
          max by (cluster, namespace, owner, run, attempt) (last_over_time(fr_agent_heartbeat_time_seconds[10m]))
          == on (run, attempt) group_left max by (run, attempt) (last_over_time(fr_agent_heartbeat_time_seconds[450s] offset 150s))
          >= on (run) group_left max by (run) (last_over_time(fr_attempt_start_time_seconds[15m]))
          unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has stopped reporting"
          description: All its agents fell silent while its ranks were alive. A hang would now go unseen.
          dashboard_url: *dashboard
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=16'

      # A signal that has never been delivered has no receiver, which is a choice.
      - alert: TrainingExporterLosingData
        expr: |
          group by (cluster, namespace, owner, run, attempt, loss) (
            label_replace(increase(fr_records_lost_total[3m]) > 0, "loss", "records", "", "")
            or label_replace(increase(fr_export_dropped_total[3m]) > 0 and fr_exported_total > 0, "loss", "$1", "signal", "(.*)")
            or label_replace(increase(fr_export_failures_total{signal="evidence"}[3m]) > 0, "loss", "evidence", "", "")
            or label_replace(fr_rank_blind_spot{kind="recorder"} > 0, "loss", "recorder", "", "")
          )
          unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: fr-otel keeps losing data ({{ $labels.loss }})"
          description: The job is not affected, but what is known of it is incomplete.
          dashboard_url: *dashboard
          runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=17'
