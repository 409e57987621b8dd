# Two replicas of two pods each. Indexes 0 and 1 are replica 0, and its first pod holds the rendezvous.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, service.yaml]
patches:
  - target: {kind: Job}
    patch: |
      - {op: replace, path: /spec/completions, value: 4}
      - {op: replace, path: /spec/parallelism, value: 4}
      - {op: add, path: /spec/template/spec/subdomain, value: titan-elastic}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --hosts-per-replica=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--hosts=titan-elastic-{}.titan-elastic"}
