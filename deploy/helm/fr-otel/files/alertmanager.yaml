# Made from deploy/alertmanager/alertmanager.yml by `python -m deploy.kubernetes.build`. Do not edit.
inhibitRules:
- equal: [namespace, run]
  sourceMatch:
  - {matchType: '=', name: alertname, value: TrainingJobCrashLooping}
  targetMatch:
  - {matchType: =~, name: alertname, value: Training(JobCrashed|JobSilent|RankCrashed|ExporterStale)}
- equal: [run, attempt]
  sourceMatch:
  - {matchType: =~, name: alertname, value: Training(JobHung|JobWaiting|JobCrashed|MachineFault)}
  targetMatch:
  - {matchType: =~, name: alertname, value: Training(JobSilent|JobSlow|JobSlowedDown|RankBlocking|RankCrashed|CollectiveMismatch|CollectiveStuck|RanksMissing|RankUnresponsive|Paused|WaitCounterStuck|Straggler|ExporterStale|ExporterLosingData)}
- equal: [alertname, run, attempt]
  sourceMatch:
  - {matchType: =~, name: alertname, value: Training(JobHung|JobCrashed|MachineFault)}
  - {matchType: '!=', name: rank, value: ''}
  targetMatch:
  - {matchType: =~, name: alertname, value: Training(JobHung|JobCrashed|MachineFault)}
  - {matchType: '=', name: rank, value: ''}
- equal: [run, attempt]
  sourceMatch:
  - {matchType: '=', name: alertname, value: TrainingJobSlow}
  targetMatch:
  - {matchType: '=', name: alertname, value: TrainingStraggler}
- equal: [run, attempt]
  sourceMatch:
  - {matchType: '=', name: alertname, value: TrainingJobSilent}
  targetMatch:
  - {matchType: =~, name: alertname, value: Training(RanksMissing|ExporterStale)}
- equal: [run, attempt]
  sourceMatch:
  - {matchType: =~, name: alertname, value: Training(RankBlocking|RankCrashed|CollectiveMismatch)}
  targetMatch:
  - {matchType: =~, name: alertname, value: Training(CollectiveStuck|RanksMissing|RankUnresponsive|Paused|WaitCounterStuck|Straggler|ExporterStale|ExporterLosingData)}
- equal: [run, attempt]
  sourceMatch:
  - {matchType: '=', name: alertname, value: TrainingCollectiveStuck}
  - {matchType: '=', name: severity, value: critical}
  targetMatch:
  - {matchType: '=', name: alertname, value: TrainingCollectiveStuck}
  - {matchType: '=', name: severity, value: warning}
- equal: [run, attempt]
  sourceMatch:
  - {matchType: =~, name: alertname, value: Training(RankUnresponsive|WaitCounterStuck)}
  targetMatch:
  - {matchType: '=', name: alertname, value: TrainingPaused}
pagerduty:
  class: '{{ .CommonLabels.cause }}'
  component: '{{ .CommonLabels.host }}'
  description: '{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.summary }}'
  details:
  - {key: firing, value: '{{ range $n, $_ := .Alerts.Firing }}{{ if lt $n 4 }}{{ .Annotations.summary }}. {{ .Annotations.description }}

      {{ end }}{{ end }}'}
  - {key: resolved, value: '{{ "" }}'}
  - {key: impact, value: '{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.impact }}'}
  - {key: advice, value: '{{ .CommonAnnotations.advice }}'}
  - {key: namespace, value: '{{ .CommonLabels.namespace }}'}
  - {key: pod, value: '{{ .CommonLabels.pod }}'}
  - {key: owner, value: '{{ .CommonLabels.owner }}'}
  - {key: trace, value: '{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.trace_url }}'}
  group: '{{ .GroupLabels.run }}'
  pagerDutyLinkConfigs:
  - {alt: Dashboard, href: '{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.dashboard_url }}'}
  - {alt: Runbook, href: '{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.runbook_url }}'}
  sendResolved: true
  severity: '{{ or .CommonLabels.severity "critical" }}'
route:
  groupBy: [namespace, run]
  groupInterval: 1m
  groupWait: 30s
  matchers:
  - {matchType: =~, name: alertname, value: Training.*}
  receiver: training
  repeatInterval: 4h
slack:
  color: '{{ if eq .Status "resolved" }}#808080{{ else if eq .CommonLabels.severity "warning" }}warning{{ else }}danger{{ end }}'
  fallback: '{{ if eq .Status "resolved" }}Alert ended: {{ end }}{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.summary | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;"
    }}'
  mrkdwnIn: [pretext]
  sendResolved: true
  text: '{{- define "escaped" }}{{ . | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;" }}{{ end }}

    {{- range $n, $_ := or .Alerts.Firing .Alerts }}{{ if lt $n 4 }}{{ if $n }}


    {{ template "escaped" .Annotations.summary }}

    {{ end }}{{ template "escaped" .Annotations.description }}

    {{ with .Annotations.impact }}{{ template "escaped" . }}

    {{ end }}{{ with and (eq .Status "firing") .Annotations.advice }}Next: {{ template "escaped" . }}

    {{ end }}{{ with .Labels.pod }}Pod: {{ template "escaped" . }}

    {{ end }}{{ with and (not .Annotations.impact) .Labels.owner }}Owner: {{ template "escaped" . }}

    {{ end }}<{{ .Annotations.dashboard_url }}|Dashboard>{{ with .Annotations.trace_url }}  <{{ . }}|Trace>{{ end }}  <{{ .Annotations.runbook_url }}|Runbook>

    {{- end }}{{ end }}'
  title: '{{ if eq .Status "resolved" }}Alert ended: {{ end }}{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.summary | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;"
    }}'
  titleLink: '{{ (index (or .Alerts.Firing .Alerts) 0).Annotations.dashboard_url }}'
