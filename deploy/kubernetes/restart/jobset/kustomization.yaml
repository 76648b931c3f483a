# A JobSet that is restarted when another attempt can help. See docs/restarts.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - jobset.yaml
  - ../script
images:
  # Built from deploy/example/Dockerfile. Set newName to where you pushed it.
  - name: fr-otel-example
    newName: fr-otel-example
    newTag: 0.2.0
