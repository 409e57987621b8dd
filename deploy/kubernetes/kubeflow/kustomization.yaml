# The Job of ../base as a runtime of Kubeflow Trainer, and a TrainJob that uses it. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, train-job.yaml]
configurations: [references.yaml]
patches:
  - target: {kind: Job}  # The TrainJob's numNodes decides the size.
    patch: |
      - {op: remove, path: /spec/completions}
      - {op: remove, path: /spec/parallelism}
      - {op: test, path: /spec/template/spec/containers/0/env/1/name, value: TITAN_ELASTIC_GROUP_SIZE}
      - {op: remove, path: /spec/template/spec/containers/0/env/1}
      - {op: replace, path: /spec/template/spec/containers/0/name, value: node}
      - {op: replace, path: /spec/podFailurePolicy/rules/0/onExitCodes/containerName, value: node}
      - {op: replace, path: /spec/podFailurePolicy/rules/1/onExitCodes/containerName, value: node}
  - target: {kind: Job}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /apiVersion, value: trainer.kubeflow.org/v1alpha1}
      - {op: replace, path: /kind, value: TrainingRuntime}
      - {op: move, from: /spec, path: /job}
      - op: add
        path: /spec
        value:
          mlPolicy: {numNodes: 1, torch: {}}
          template:
            spec:
              replicatedJobs:
                - name: node
                  template:
                    metadata:
                      labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
      - {op: move, from: /job, path: /spec/template/spec/replicatedJobs/0/template/spec}
