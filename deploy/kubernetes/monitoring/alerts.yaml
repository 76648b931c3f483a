# Made from deploy/prometheus/alerts.yml by `python -m deploy.kubernetes.build`. Do not edit.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: fr-otel-alerts
spec:
  # The default alerts for jobs that run with fr-otel. See docs/alerts.md.
  #
  # The agents export the job's state as fr_job_state, and these rules only pass it on. Its value is the time at
  # which the state began, and 0 once it is over. So `last_over_time(...) > 0` is what an agent said last, and
  # neither a failed scrape nor a kill ends an alert. `topk` takes one agent's series for each culprit, and
  # `label_replace` puts the culprit's pod in place of that agent's.
  # The clause on fr_attempt_end_time_seconds ends an alert once the run's next attempt has started.
  #
  # No rule reads another's result, so you can drop, change or reorder any. Each name has one severity, because
  # kube-prometheus-stack lets a critical alert mute the warnings of its name in the whole namespace.
  # A label set to "" is there for the annotations only. Links lead to the external label `grafana_url`.
  groups:
    - name: fr-otel-verdicts
      interval: 15s
      rules:
        - alert: TrainingJobHung
          expr: |
            max by (
              cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
            ) (topk by (run, attempt, rank) (1, label_replace(
              last_over_time(fr_job_state{severity="critical"}[3m]) > 0, "pod", "$1", "pod_name", "(.*)"
            )))
            unless on (run, attempt) last_over_time(fr_job_state{state="crashed"}[10m]) > 0
            unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
              < on (run) group_left max by (run) (min by (run, attempt) (last_over_time(fr_attempt_start_time_seconds[15m])))
          labels: &culprit
            severity: critical
            place: ""
            advice: ""
            step: ""
            waiting: ""
            trace_id: ""
          annotations: &waits
            summary: >-
              {{ $labels.run }} hangs{{ with $labels.rank }}: rank {{ . }} on {{ $labels.host }} is at fault{{ end }}
            description: >-
              {{ if eq $labels.verdict "paused" }}What the ranks wait for may still be getting on
              {{- else if eq $labels.cause "exit_hang" }}It is done, but does not exit
              {{- else if eq $labels.verdict "absent" }}It never entered the op that others wait in
              {{- else if eq $labels.verdict "unresponsive" }}It does not respond
              {{- else if eq $labels.verdict "mismatch" }}Ranks issued different ops
              {{- else if eq $labels.verdict "deadlock" }}Ranks wait for each other
              {{- else if eq $labels.verdict "all_stuck" }}No rank moves, and none is in an op
              {{- else }}Ranks wait in an op that does not finish{{ end }}.
              {{- if and $labels.cause (ne $labels.cause "unknown") }} The cause is {{ $labels.cause }} (domain: {{ $labels.domain }}).{{ end }}
              {{- with $labels.place }} The rank is in {{ . }}.{{ end }}
              {{- if not $labels.rank }}
              {{- range printf "group by (rank, host, place) (fr_rank_awaited_info{run=%q, attempt=%q} > 0)" $labels.run $labels.attempt | query | sortByLabel "rank" }}
              Rank {{ label "rank" . }} on {{ label "host" . }} is awaited{{ with label "place" . }}, and is in {{ . }}{{ end }}.{{ end }}{{ end }}
            impact: &impact >-
              Since {{ $value | printf "%.0f" | humanizeTimestamp }}{{ with $labels.step }}, at step {{ . }}{{ end }}.
              {{- range printf "max(last_over_time(fr_world_size{run=%q, attempt=%q}[10m]))" $labels.run $labels.attempt | query }}
              The job has {{ value . | printf "%.0f" }} ranks (GPUs){{ with $labels.waiting }}, and {{ . }} of them wait{{ end }}.{{ end }}
              {{- with $labels.owner }} Its owner is {{ . }}.{{ end }}
            advice: &advice "{{ $labels.advice }}"
            trace_url: &trace '{{ with $labels.trace_id }}{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-trace?var-trace_id={{ . }}{{ end }}'
            # From a quarter of an hour before the run's first alert until now.
            dashboard_url: &dashboard >-
              {{ or $externalLabels.grafana_url "http://localhost:3000" -}}
              /d/fr-otel-run?var-run={{ urlquery $labels.run }}{{ with $labels.attempt }}&var-attempt={{ urlquery . }}{{ end -}}
              &from={{ range printf "(min(ALERTS_FOR_STATE{run=%q}) or vector(time())) - 900" $labels.run | query }}{{ value . | printf "%.0f000" }}{{ end -}}
              &to={{ range query "vector(time())" }}{{ value . | printf "%.0f000" }}{{ end }}
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=1'

        # A warning for the same waits, before they have lasted long enough or been proven hopeless.
        - alert: TrainingJobWaiting
          expr: |
            max by (
              cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
            ) (topk by (run, attempt, rank) (1, label_replace(
              last_over_time(fr_job_state{severity="warning"}[3m]) > 0, "pod", "$1", "pod_name", "(.*)"
            )))
            unless on (run, attempt) last_over_time(fr_job_state{severity="critical"}[3m]) > 0
            unless on (run, attempt) last_over_time(fr_job_state{state="crashed"}[10m]) > 0
            unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
              < on (run) group_left max by (run) (min by (run, attempt) (last_over_time(fr_attempt_start_time_seconds[15m])))
          labels: &warning
            <<: *culprit
            severity: warning
          annotations:
            <<: *waits
            summary: >-
              {{ $labels.run }} waits{{ with $labels.rank }} for rank {{ . }} on {{ $labels.host }}, which stands still{{ else }}
              {{- range printf "topk(1, fr_job_ranks{run=%q, attempt=%q, role='awaited'} > 0)" $labels.run $labels.attempt | query }}
              for rank{{ if gt (value .) 1.0 }}s{{ end }} {{ label "ranks" . | printf "%.60s" }}{{ end }}{{ end }}
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=18'

        # The wait gives a launcher time to restart the job.
        - alert: TrainingJobCrashed
          expr: |
            max by (
              cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
            ) (topk by (run, attempt, rank) (1, label_replace(
              last_over_time(fr_job_state{state="crashed", domain!~"machine|network"}[10m]) > 0, "pod", "$1", "pod_name", "(.*)"
            )))
            unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
              < on (run) group_left max by (run) (min by (run, attempt) (last_over_time(fr_attempt_start_time_seconds[15m])))
          for: 30s
          labels: *warning
          annotations: &crashed
            summary: >-
              {{ $labels.run }} crashed{{ with $labels.rank }}: rank {{ . }} on {{ $labels.host }}
              {{ if eq $labels.verdict "crashed" }}failed first{{ else }}is at fault{{ end }}{{ end }}
            description: >-
              The cause is {{ $labels.cause }} (domain: {{ $labels.domain }}).
              {{- if eq $labels.verdict "crashed" }}
              {{- range printf "topk(1, last_over_time(fr_rank_end_time_seconds{run=%q, attempt=%q, rank=%q}[10m]))" $labels.run $labels.attempt $labels.rank | query }}
              The rank ended with {{ or (label "exception" .) (label "signal" .) (printf "status %s" (label "exit_code" .)) }}.{{ end }}{{ end }}
            impact: *impact
            advice: *advice
            dashboard_url: *dashboard
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=2'

        # The same, where the site is at fault. A restart does not end it, since the host is still bad.
        - alert: TrainingMachineFault
          expr: |
            max by (
              cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
            ) (topk by (run, attempt, rank) (1, label_replace(
              last_over_time(fr_job_state{state="crashed", domain=~"machine|network"}[10m]) > 0, "pod", "$1", "pod_name", "(.*)"
            )))
          labels: *culprit
          annotations:
            <<: *crashed
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=3'

        - alert: TrainingJobCrashLooping
          expr: |
            count by (cluster, namespace, owner, run) (
              group by (cluster, namespace, owner, run, attempt) (last_over_time(fr_job_state{state=~"crashed|killed"}[30m]) > 0)
            ) >= 4
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.run }} keeps restarting"
            description: >-
              {{ $value }} of its attempts have crashed or hung in 30 minutes.
              {{- range printf "topk(3, group by (cause, domain) (last_over_time(fr_job_state{run=%q, state=~'crashed|killed'}[30m]) > 0))" $labels.run | query }}
              One cause was {{ label "cause" . }} (domain: {{ label "domain" . }}).{{ end }}
            impact: >-
              {{ range printf "min(last_over_time(fr_job_state{run=%q, state=~'crashed|killed'}[30m]) > 0)" $labels.run | query -}}
              Since {{ value . | printf "%.0f" | humanizeTimestamp }}.{{ end }}
              {{- range printf "max(last_over_time(fr_world_size{run=%q}[30m]))" $labels.run | query }}
              The job has {{ value . | printf "%.0f" }} ranks (GPUs).{{ end }}
              {{- with $labels.owner }} Its owner is {{ . }}.{{ end }}
            dashboard_url: *dashboard
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=4'

        - alert: TrainingJobSlow
          expr: |
            max by (
              cluster, namespace, owner, run, attempt, verdict, cause, domain, rank, host, pod, place, advice, step, waiting, trace_id
            ) (topk by (run, attempt, rank) (1, label_replace(
              last_over_time(fr_job_state{state="slow"}[150s]) > 0, "pod", "$1", "pod_name", "(.*)"
            )))
            unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
          for: 90s
          labels: *warning
          annotations:
            summary: "{{ $labels.run }} is slow: rank {{ $labels.rank }} on {{ $labels.host }} keeps coming last"
            description: >-
              The others wait for it in every step.
              {{- range printf "max(fr_straggler_cost_ratio{run=%q, attempt=%q, rank=%q}) > 0" $labels.run $labels.attempt $labels.rank | query }}
              It costs {{ value . | humanizePercentage }} of the job's time.{{ end }}
            impact: *impact
            advice: *advice
            dashboard_url: *dashboard
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=5'

        # An agent's heartbeat has stood still for more than two scrapes of a minute, and it told of no ending.
        # The alert is about the first agent that fell silent, unless an attempt has started since.
        # The kube_ metric is optional.
        - alert: TrainingJobSilent
          expr: |
            bottomk by (run, attempt) (1,
              max by (cluster, namespace, owner, run, attempt, agent, pod) (last_over_time(fr_agent_heartbeat_time_seconds[10m]))
              == on (run, attempt, agent) group_left
              max by (run, attempt, agent) (last_over_time(fr_agent_heartbeat_time_seconds[450s] offset 150s))
              unless on (run, attempt, agent) last_over_time(fr_attempt_end_time_seconds[15m])
              unless on (namespace, pod) last_over_time(kube_pod_container_status_terminated_reason{reason="Completed"}[15m]) > 0
            )
            >= on (run) group_left max by (run) (min by (run, attempt) (last_over_time(fr_attempt_start_time_seconds[15m])))
            unless on (run, attempt) last_over_time(fr_job_state{state="ended"}[15m]) > 0
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.run }} has gone silent on {{ or $labels.pod $labels.agent }}"
            description: >-
              That node stopped reporting while its ranks were alive. It was killed outright, as by a memory limit,
              or its metrics no longer arrive, or are pushed over gRPC by a clock that is minutes slow.
              {{- range printf "topk(1, last_over_time(kube_pod_container_status_terminated_reason{namespace=%q, pod=%q}[15m]) > 0)" $labels.namespace $labels.pod | query }}
              Kubernetes says {{ label "reason" . }}.{{ end }}
            impact: *impact
            dashboard_url: *dashboard
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=6'

        # The job runs on, but its results are wrong. The alert outlasts a pause of the job's, and the job itself.
        - alert: TrainingJobOutOfStep
          expr: |
            min by (cluster, namespace, owner, run, attempt) (max_over_time(fr_job_state{state="out_of_step"}[10m]) > 0)
          labels:
            severity: warning
          annotations:
            summary: >-
              {{ $labels.run }} is out of step
              {{- range printf "topk(1, last_over_time(fr_job_ranks{run=%q, attempt=%q, role='out_of_step'}[10m]))" $labels.run $labels.attempt | query }}:
              look at rank{{ if gt (value .) 1.0 }}s{{ end }} {{ label "ranks" . | printf "%.60s" }}{{ end }}
            description: >-
              It runs on, but its ranks pair different calls, so the results of those ops are wrong. The job's log has the lines.
            impact: *impact
            advice: stop the job, make all ranks issue the same ops, and resume from a checkpoint that is older than this
            dashboard_url: *dashboard
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=19'

        # The gauge is like fr_job_state: the time at which it began, and 0 once it is over.
        - alert: TrainingJobSlowedDown
          expr: |
            max by (cluster, namespace, owner, run, attempt, grew, step, change, advice) (
              last_over_time(fr_slowed_down_time_seconds[150s]) > 0
            )
            unless on (run, attempt) last_over_time(fr_attempt_end_time_seconds[15m])
          for: 90s
          labels:
            severity: warning
            step: ""
            change: ""
            advice: ""
          annotations:
            summary: "{{ $labels.run }} has become slower than it was"
            description: "On all ranks {{ $labels.change }}."
            impact: *impact
            advice: *advice
            dashboard_url: *dashboard
            runbook_url: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/fr-otel-runbooks?viewPanel=20'
