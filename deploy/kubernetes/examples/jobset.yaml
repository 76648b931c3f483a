# A JobSet on the hosts' own network, as RDMA often needs. See docs/deploy.md.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  replicatedJobs:
    - name: node
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            metadata:
              labels:
                fr-otel/scrape: "true"
                # Jobs that may share a node each need a number of their own, here and for --master-port.
                fr-otel/port: "19464"
                fr-otel/owner: research
            spec:
              hostNetwork: true
              dnsPolicy: ClusterFirstWithHostNet
              # This job's own pods have one number, so keep them apart.
              affinity:
                podAntiAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    - topologyKey: kubernetes.io/hostname
                      labelSelector: {matchLabels: {fr-otel/port: "19464"}}
                      namespaceSelector: {}
              restartPolicy: Never
              terminationGracePeriodSeconds: 60
              containers:
                - name: train
                  image: fr-otel-example:0.2.0
                  command:
                    - ./until-scraped.sh
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=1
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=$(JOB_NAME)-node-0-0.$(JOB_NAME)
                    - --master-port=29500
                    - train.py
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
                    - name: OTEL_EXPORTER_PROMETHEUS_PORT
                      valueFrom: {fieldRef: {fieldPath: "metadata.labels['fr-otel/port']"}}
                    - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-collector.monitoring:4318"}
                  securityContext:
                    capabilities: {add: [SYS_PTRACE]}
                  resources:
                    limits: {nvidia.com/gpu: 1}
                  volumeMounts:
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - {name: shm, emptyDir: {medium: Memory}}
