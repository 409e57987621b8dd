apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: titan-elastic
spec:
  accessModes: [ReadWriteMany]  # Name a storage class that has it.
  resources:
    requests: {storage: 1Ti}
