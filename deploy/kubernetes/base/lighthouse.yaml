apiVersion: apps/v1
kind: Deployment
metadata:
  name: titan-elastic-lighthouse
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would split the replicas.
  selector:
    matchLabels: {app.kubernetes.io/name: titan-elastic, app.kubernetes.io/component: lighthouse}
  template:
    metadata:
      labels: {app.kubernetes.io/component: lighthouse}
    spec:
      automountServiceAccountToken: false
      tolerations:  # Leave a dead node after 15 s, not 300.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lighthouse
          image: titan-elastic
          command: [titan-elastic, lighthouse, "--bind=0.0.0.0:29510"]
          ports:
            - {name: lighthouse, containerPort: 29510}
          readinessProbe:
            tcpSocket: {port: lighthouse}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: lighthouse}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: titan-elastic-lighthouse
spec:
  selector: {app.kubernetes.io/name: titan-elastic, app.kubernetes.io/component: lighthouse}
  ports:
    - {name: lighthouse, port: 29510}
