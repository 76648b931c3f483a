# One page for an incident: a run's alerts travel together, and the one nearest the cause mutes the rest.
# To use your own Alertmanager, copy the inner route and the inhibit rules. See docs/alerts.md.
route:
  receiver: training
  routes:
    - matchers: ['alertname =~ "Training.*"']
      receiver: training
      group_by: [run]
      # Long enough for the rules to find the cause after they have seen the symptom.
      group_wait: 30s
      group_interval: 5m
      repeat_interval: 4h

receivers:
  # Alerts show in Alertmanager's own page until you add a destination, such as:
  #   webhook_configs:
  #     - url: https://pager.example.com/hook
  - name: training

inhibit_rules:
  # A cause mutes its symptoms.
  - source_matchers:
      - alertname =~ "TrainingRankBlocking|TrainingRankCrashed|TrainingCollectiveMismatch|TrainingRanksMissing"
      - severity = "critical"
    target_matchers:
      - alertname = "TrainingCollectiveStuck"
    equal: [run, attempt]
  # A lost node explains why the ranks on the others failed...
  - source_matchers:
      - alertname = "TrainingRanksMissing"
      - severity = "critical"
    target_matchers:
      - alertname = "TrainingRankCrashed"
      - rank = ""
    equal: [run, attempt]
  # ...but matters less than a rank that is seen to be at fault.
  - source_matchers:
      - alertname =~ "TrainingRankBlocking|TrainingRankCrashed|TrainingCollectiveMismatch"
      - rank != ""
    target_matchers:
      - alertname = "TrainingRanksMissing"
    equal: [run, attempt]
  # While a job is stuck or down, nothing else about it is news.
  - source_matchers:
      - alertname =~ "TrainingRankBlocking|TrainingRankCrashed|TrainingCollectiveMismatch|TrainingCollectiveStuck"
    target_matchers:
      - alertname =~ "Training(RankUnresponsive|Paused|WaitCounterStuck|Straggler|ExporterStale|ExporterLosingData)"
    equal: [run, attempt]
  # A stopped rank or a stuck counter says more than the pause that it causes.
  - source_matchers:
      - alertname =~ "TrainingRankUnresponsive|TrainingWaitCounterStuck"
    target_matchers:
      - alertname = "TrainingPaused"
    equal: [run, attempt]
