apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    # A Job that fails in any other way, here by its backoffLimit, restarts all pods.
    maxRestarts: 3
    rules:
      - name: failUnlessARestartHelps
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: node
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          podFailurePolicy:
            rules:
              # The pod of a lost node has no exit status to go by.
              - action: Count
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              - action: FailJob
                onExitCodes: {containerName: train, operator: NotIn, values: [75]}
          template:
            spec:
              restartPolicy: Never
              # These keep the next pods off a node that is at fault.
              serviceAccountName: marks-bad-nodes
              affinity:
                podAntiAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    - labelSelector: {matchLabels: {fr-otel/bad-node: "true"}}
                      topologyKey: kubernetes.io/hostname
              terminationGracePeriodSeconds: 60
              containers:
                - name: train
                  image: fr-otel-example
                  command:
                    - /restart/exit-by-domain.sh
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=$(RANKS_PER_POD)
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=$(MASTER_ADDR)
                    - --master-port=$(MASTER_PORT)
                    - train.py
                  env:
                    - {name: RANKS_PER_POD, value: "1"}
                    - {name: MASTER_ADDR, value: train-node-0-0.train}
                    - {name: MASTER_PORT, value: "29500"}
                    - name: POD_NAMESPACE
                      valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                    - name: POD_OWNER
                      valueFrom: {fieldRef: {fieldPath: "metadata.labels['fr-otel/owner']"}}
                    - name: NODE_NAME
                      valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                    - {name: FR_OTEL, value: "1"}
                    - {name: FR_OTEL_ABORT_SECONDS, value: "300"}
                    - {name: FR_OTEL_RUN, value: $(POD_NAMESPACE).train}
                    - {name: FR_OTEL_DIR, value: /evidence}
                    - {name: OTEL_RESOURCE_ATTRIBUTES, value: host.name=$(NODE_NAME)}
                    # Metrics, traces and verdicts are pushed to your Collector: set its address.
                    - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-collector.monitoring:4318"}
                  resources:
                    requests: {cpu: "2", memory: 4Gi}
                    limits: {memory: 4Gi, nvidia.com/gpu: 1}
                  volumeMounts:
                    - {name: evidence, mountPath: /evidence}
                    - {name: shm, mountPath: /dev/shm}
                    - {name: restart, mountPath: /restart}
              volumes:
                - {name: evidence, persistentVolumeClaim: {claimName: fr-otel-evidence}}
                - {name: shm, emptyDir: {medium: Memory}}
                - {name: restart, configMap: {name: exit-by-domain, defaultMode: 493}} # 0755
