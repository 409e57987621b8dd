# Gives each pod a name, from its start.
apiVersion: v1
kind: Service
metadata:
  name: titan-elastic
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: titan-elastic, app.kubernetes.io/component: replica}
