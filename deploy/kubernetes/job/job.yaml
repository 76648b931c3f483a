# Gives each pod a name by which the others find it: train-0.train, train-1.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        # The PodMonitor looks for this label, and for the port named fr-otel.
        fr-otel/scrape: "true"
        # Alerts get this as their `owner`.
        fr-otel/owner: research
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      # Up to 30 s for torchrun to stop its ranks, and the rest for the last scrape.
      terminationGracePeriodSeconds: 60
      containers:
        - name: train
          image: fr-otel-example
          command:
            - ./until-scraped.sh
            - torchrun
            - --nnodes=2
            - --nproc-per-node=$(RANKS_PER_POD)
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=$(MASTER_ADDR)
            - --master-port=$(MASTER_PORT)
            - train.py
          env:
            - {name: RANKS_PER_POD, value: "1"}
            - {name: MASTER_ADDR, value: train-0.train}
            - {name: MASTER_PORT, value: "29500"}
            - {name: FR_OTEL, value: "1"}
            # fr-otel reads POD_NAMESPACE, POD_NAME and NODE_NAME for the k8s.* attributes.
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: JOB_NAME
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_OWNER
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['fr-otel/owner']"}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: FR_OTEL_RUN, value: $(POD_NAMESPACE).$(JOB_NAME)}
            - {name: FR_OTEL_DIR, value: /evidence}
            # With host.name, verdicts and alerts name the machine to drain, not the pod.
            - {name: OTEL_RESOURCE_ATTRIBUTES, value: host.name=$(NODE_NAME)}
            # Prometheus scrapes the metrics. Traces and verdicts go to your Collector: set its address.
            - {name: OTEL_METRICS_EXPORTER, value: prometheus}
            - {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-collector.monitoring:4318"}
          ports:
            - {name: fr-otel, containerPort: 9464}
          # For py-spy, which reads the stack of a rank that holds the GIL. Remove it where policy forbids it.
          securityContext:
            capabilities: {add: [SYS_PTRACE]}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: evidence, mountPath: /evidence}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # This goes with the pod. With a ReadWriteMany claim, evidence outlives it.
        - {name: evidence, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
