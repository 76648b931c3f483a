# Each attempt's failure is kept here, for the next pods to compare theirs with.
# Set storageClassName if your default class cannot be mounted on several nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fr-otel-evidence
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
