# Two members and a spare. Keep the pods equal to TITAN_ELASTIC_GROUP_SIZE plus --spares. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../statefulset, disruption-budget.yaml]
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: replace, path: /spec/replicas, value: 3}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --spares=1}
