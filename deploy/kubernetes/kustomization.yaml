# The example job and the monitoring for it. Each folder can also be applied alone. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - monitoring
  - job
