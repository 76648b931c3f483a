apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - account.yaml
  - evidence.yaml
  - markers.yaml
configMapGenerator:
  - name: exit-by-domain
    files:
      - exit-by-domain.sh
      - mark-nodes.py
    options:
      # kustomize would not find the name inside a JobSet, to change it there too.
      disableNameSuffixHash: true
