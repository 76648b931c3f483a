# The example Job, restarted when another attempt can help. See docs/restarts.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../job
  - ../script
patches:
  - path: restart.yaml
    target: {kind: Job, name: train}
