# A drain of nodes takes the next pod only once the last is back as a spare, so the group stays full.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: titan-elastic
  labels: {app.kubernetes.io/name: titan-elastic}
spec:
  maxUnavailable: 1  # No more than --spares.
  unhealthyPodEvictionPolicy: AlwaysAllow  # A pod that keeps failing must not hold up a drain.
  selector:
    matchLabels: {app.kubernetes.io/name: titan-elastic, app.kubernetes.io/component: replica}
