# The job's pods may read the markers and bind them to a node, and nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: marks-bad-nodes
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: marks-bad-nodes
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get], resourceNames: [bad-node-1, bad-node-2, bad-node-3]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create], resourceNames: [bad-node-1, bad-node-2, bad-node-3]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: marks-bad-nodes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: marks-bad-nodes}
subjects: [{kind: ServiceAccount, name: marks-bad-nodes}]
