# A Kubeflow Trainer 2 job. Its runtime holds all that fr-otel needs, because a TrainJob's overrides cannot add a
# port or a capability, and differ between releases. See docs/deploy.md.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-fr-otel
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                metadata:
                  labels:
                    fr-otel/scrape: "true"
                    fr-otel/port: "9464"
                    fr-otel/owner: research
                spec:
                  # JobSet's default would restart one node's container alone, while its peers wait in the old job.
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 60
                  containers:
                    - name: node
                      image: fr-otel-example:0.2.0
                      env:
                        - {name: FR_OTEL, value: "1"}
                        - name: POD_NAMESPACE
                          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                        - name: POD_NAME
                          valueFrom: {fieldRef: {fieldPath: metadata.name}}
                        - name: POD_OWNER
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['fr-otel/owner']"}}
                        - name: NODE_NAME
                          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                        - name: JOB_NAME
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}
                        - {name: FR_OTEL_RUN, value: $(POD_NAMESPACE).$(JOB_NAME)}
                        - {name: OTEL_RESOURCE_ATTRIBUTES, value: host.name=$(NODE_NAME)}
                        - {name: OTEL_METRICS_EXPORTER, value: prometheus}
                        - {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
                        - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-collector.monitoring:4318"}
                      securityContext:
                        capabilities: {add: [SYS_PTRACE]}
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {kind: TrainingRuntime, name: torch-fr-otel}
  trainer:
    numNodes: 2
    # The controller gives torchrun its options in PET_* variables.
    command: [./until-scraped.sh, torchrun, train.py]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 1}
