# Every pod that fails counts, so this is 3 restarts of 2 pods.
- op: add
  path: /spec/backoffLimit
  value: 6
- op: add
  path: /spec/podFailurePolicy
  value:
    rules:
      # The pod of a lost node has no exit status to go by.
      - action: Count
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob
        onExitCodes: {containerName: train, operator: NotIn, values: [75]}
- op: add
  path: /spec/template/spec/containers/0/command/0
  value: /restart/exit-by-domain.sh
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: FR_OTEL_ABORT_SECONDS, value: "300"}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: restart, mountPath: /restart}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: restart, configMap: {name: exit-by-domain, defaultMode: 493}} # 0755
- op: replace
  path: /spec/template/spec/volumes/0
  value: {name: evidence, persistentVolumeClaim: {claimName: fr-otel-evidence}}
# These keep the next pods off a node that is at fault.
- op: add
  path: /spec/template/spec/serviceAccountName
  value: marks-bad-nodes
- op: remove
  path: /spec/template/spec/automountServiceAccountToken
- op: add
  path: /spec/template/spec/affinity
  value:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - labelSelector: {matchLabels: {fr-otel/bad-node: "true"}}
          topologyKey: kubernetes.io/hostname
