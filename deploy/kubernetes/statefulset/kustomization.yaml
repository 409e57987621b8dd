# The pods of ../base as a StatefulSet, which replaces a preempted pod at once, however often. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, controller.yaml, service.yaml]
patches:
  - target: {kind: Job}
    options: {allowKindChange: true}
    patch: |
      - {op: replace, path: /apiVersion, value: apps/v1}
      - {op: replace, path: /kind, value: StatefulSet}
      - {op: move, from: /spec/completions, path: /spec/replicas}
      - {op: remove, path: /spec/parallelism}
      - {op: remove, path: /spec/completionMode}
      - {op: remove, path: /spec/backoffLimitPerIndex}
      - {op: remove, path: /spec/podReplacementPolicy}
      - {op: remove, path: /spec/podFailurePolicy}
      - {op: add, path: /spec/serviceName, value: titan-elastic}
      - {op: add, path: /spec/podManagementPolicy, value: Parallel}
      # The controller edits the template to avoid a bad node, and that must restart no other pod.
      - {op: add, path: /spec/updateStrategy, value: {type: OnDelete}}
      - op: add
        path: /spec/selector
        value:
          matchLabels: {app.kubernetes.io/name: titan-elastic, app.kubernetes.io/component: replica}
      - {op: replace, path: /spec/template/spec/restartPolicy, value: Always}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: JOB_COMPLETION_INDEX
          valueFrom:
            fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
replacements:  # So that the image is named in one place.
  - source: {kind: Deployment, name: titan-elastic-lighthouse, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: titan-elastic-controller}
        fieldPaths: [spec.template.spec.containers.0.image]
