# No scheduler takes these pods. mark-nodes.py binds one to a bad node, which the job's pods then avoid.
# To use such a node again, delete its marker and apply the recipe anew.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Pod
    metadata: {name: bad-node-1, labels: {fr-otel/bad-node: "true"}}
    spec: &marker
      schedulerName: none
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 0
      tolerations: [{operator: Exists}]
      containers:
        - name: marker
          image: busybox:1.37
          command: [sleep, inf]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 32Mi}
  - apiVersion: v1
    kind: Pod
    metadata: {name: bad-node-2, labels: {fr-otel/bad-node: "true"}}
    spec: *marker
  - apiVersion: v1
    kind: Pod
    metadata: {name: bad-node-3, labels: {fr-otel/bad-node: "true"}}
    spec: *marker
