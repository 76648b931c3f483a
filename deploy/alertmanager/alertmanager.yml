# One page for an incident: a run's alerts travel together, and the one nearest the cause mutes the rest.
# To use your own Alertmanager, copy the inner route, the receivers and the inhibit rules. See docs/alerts.md.
route:
  receiver: training
  routes:
    - matchers: ['alertname =~ "Training.*"']
      receiver: training
      group_by: [namespace, run]
      # Long enough for the rules to find the cause after they have seen the symptom.
      group_wait: 30s
      # How late a warning's turning critical, or an alert's end, may be told.
      group_interval: 1m
      repeat_interval: 4h
      # Uncomment the destinations that you have, and put their secrets in the files that are named below.
      routes:
        # - {receiver: training-pagerduty, matchers: ['severity = "critical"'], continue: true}
        # - {receiver: training-slack}

receivers:
  # With no destination, alerts show in Alertmanager's own page only.
  - name: training

  - name: training-slack
    slack_configs:
      - api_url_file: /etc/alertmanager/secrets/slack-url
        send_resolved: true
        # An alert also ends when its job is dead, so that is not green.
        color: '{{ if eq .Status "resolved" }}#808080{{ else if eq .CommonLabels.severity "warning" }}warning{{ else }}danger{{ end }}'
        # A run's name and its code's names are the job's text, and Slack reads &, < and > as markup.
        title: &title >-
          {{ if eq .Status "resolved" }}Alert ended: {{ end }}{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.summary
          | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;" }}
        fallback: *title
        title_link: "{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.dashboard_url }}"
        # Without "text" in this list, _ and * in a function's name stay as they are.
        mrkdwn_in: [pretext]
        text: |-
          {{- define "escaped" }}{{ . | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;" }}{{ end }}
          {{- range $n, $_ := or .Alerts.Firing .Alerts }}{{ if lt $n 4 }}{{ if $n }}

          {{ template "escaped" .Annotations.summary }}
          {{ end }}{{ template "escaped" .Annotations.description }}
          {{ with .Annotations.impact }}{{ template "escaped" . }}
          {{ end }}{{ with and (eq .Status "firing") .Annotations.advice }}Next: {{ template "escaped" . }}
          {{ end }}{{ with .Labels.pod }}Pod: {{ template "escaped" . }}
          {{ end }}{{ with and (not .Annotations.impact) .Labels.owner }}Owner: {{ template "escaped" . }}
          {{ end }}<{{ .Annotations.dashboard_url }}|Dashboard>{{ with .Annotations.trace_url }}  <{{ . }}|Trace>{{ end }}  <{{ .Annotations.runbook_url }}|Runbook>
          {{- end }}{{ end }}

  - name: training-pagerduty
    pagerduty_configs:
      - routing_key_file: /etc/alertmanager/secrets/pagerduty-key
        send_resolved: true
        description: "{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.summary }}"
        severity: '{{ or .CommonLabels.severity "critical" }}'
        class: "{{ .CommonLabels.cause }}"
        component: "{{ .CommonLabels.host }}"
        group: "{{ .GroupLabels.run }}"
        details:
          firing: |-
            {{ range $n, $_ := .Alerts.Firing }}{{ if lt $n 4 }}{{ .Annotations.summary }}. {{ .Annotations.description }}
            {{ end }}{{ end }}
          resolved: ""
          impact: "{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.impact }}"
          advice: "{{ .CommonAnnotations.advice }}"
          namespace: "{{ .CommonLabels.namespace }}"
          pod: "{{ .CommonLabels.pod }}"
          owner: "{{ .CommonLabels.owner }}"
          trace: "{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.trace_url }}"
        links:
          - {text: Dashboard, href: "{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.dashboard_url }}"}
          - {text: Runbook, href: "{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.runbook_url }}"}

inhibit_rules:
  # A loop says more than its latest failure...
  - source_matchers:
      - alertname = "TrainingJobCrashLooping"
    target_matchers:
      - alertname =~ "Training(JobCrashed|JobSilent|RankCrashed|ExporterStale)"
    equal: [namespace, run]
  # ...a hang, a wait or a crash more than what goes with it...
  - source_matchers:
      - alertname =~ "Training(JobHung|JobWaiting|JobCrashed|MachineFault)"
    target_matchers:
      - alertname =~ "Training(JobSilent|JobSlow|JobSlowedDown|RankBlocking|RankCrashed|CollectiveMismatch|CollectiveStuck|RanksMissing|RankUnresponsive|Paused|WaitCounterStuck|Straggler|ExporterStale|ExporterLosingData)"
    equal: [run, attempt]
  # ...and a node that names the culprit more than one that cannot.
  - source_matchers:
      - alertname =~ "Training(JobHung|JobCrashed|MachineFault)"
      - rank != ""
    target_matchers:
      - alertname =~ "Training(JobHung|JobCrashed|MachineFault)"
      - rank = ""
    equal: [alertname, run, attempt]

  # ---- The rest is for rules.yml. The default alerts mute their doubles there.
  - source_matchers:
      - alertname = "TrainingJobSlow"
    target_matchers:
      - alertname = "TrainingStraggler"
    equal: [run, attempt]
  - source_matchers:
      - alertname = "TrainingJobSilent"
    target_matchers:
      - alertname =~ "Training(RanksMissing|ExporterStale)"
    equal: [run, attempt]
  # A cause mutes its symptoms.
  - source_matchers:
      - alertname =~ "Training(RankBlocking|RankCrashed|CollectiveMismatch)"
    target_matchers:
      - alertname =~ "Training(CollectiveStuck|RanksMissing|RankUnresponsive|Paused|WaitCounterStuck|Straggler|ExporterStale|ExporterLosingData)"
    equal: [run, attempt]
  - source_matchers:
      - alertname = "TrainingCollectiveStuck"
      - severity = "critical"
    target_matchers:
      - alertname = "TrainingCollectiveStuck"
      - severity = "warning"
    equal: [run, attempt]
  - source_matchers:
      - alertname =~ "Training(RankUnresponsive|WaitCounterStuck)"
    target_matchers:
      - alertname = "TrainingPaused"
    equal: [run, attempt]
