# A RayJob for a Ray Train script. The image must have Ray, fr-otel and the script. See docs/deploy.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: train
spec:
  entrypoint: python train_with_ray.py
  shutdownAfterJobFinishes: true
  # Ray's pods outlive their ranks by this long, so the last state is scraped without until-scraped.sh.
  ttlSecondsAfterFinished: 75
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: your-ray-image:1.0.0
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels:
              fr-otel/scrape: "true"
              fr-otel/port: "9464"
              fr-otel/owner: research
          spec:
            containers:
              - name: ray-worker
                image: your-ray-image:1.0.0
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
                  - {name: FR_OTEL_RUN, value: $(POD_NAMESPACE).train}
                  - {name: OTEL_RESOURCE_ATTRIBUTES, value: host.name=$(NODE_NAME)}
                  - {name: OTEL_METRICS_EXPORTER, value: prometheus}
                  - {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
                  - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-collector.monitoring:4318"}
                securityContext:
                  capabilities: {add: [SYS_PTRACE]}
                resources:
                  limits: {nvidia.com/gpu: 1}
