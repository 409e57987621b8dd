# Tells kustomize where a runtime names the ConfigMap, whose name gets a hash.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: Job  # It goes by the kind before the patch.
        path: spec/template/spec/replicatedJobs/template/spec/template/spec/volumes/configMap/name
