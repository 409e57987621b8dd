# The secret is not here. Create it once, as docs/kubernetes.md says.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [lighthouse.yaml, replicas.yaml, volume.yaml, network-policy.yaml]
labels:
  - pairs: {app.kubernetes.io/name: titan-elastic}
    includeSelectors: false
    includeTemplates: true
images:
  - {name: titan-elastic, newTag: 0.1.0}
configMapGenerator:
  - name: titan-elastic
    files: [train.toml]
