# Two replicas of two pods each. Pods 0 and 1 are replica 0, and its first pod holds the rendezvous.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../statefulset]
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: replace, path: /spec/replicas, value: 4}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --hosts-per-replica=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--hosts=titan-elastic-{}.titan-elastic"}
