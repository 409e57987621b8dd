apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: titan-elastic
spec:
  runtimeRef: {kind: TrainingRuntime, name: titan-elastic}
  trainer:
    numNodes: 2  # The pods of all replicas.
