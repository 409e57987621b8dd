# Removes the pods when the run is over, and moves them off dead and bad nodes. Only this pod has a token.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: titan-elastic-controller
  labels: {app.kubernetes.io/name: titan-elastic}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: titan-elastic, app.kubernetes.io/component: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: titan-elastic, app.kubernetes.io/component: controller}
    spec:
      serviceAccountName: titan-elastic-controller
      tolerations:  # Leave a dead node after 15 s, not 300.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: titan-elastic
          command: [python, -m, titan_elastic.launch.kubernetes, titan-elastic]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: titan-elastic-controller
  labels: {app.kubernetes.io/name: titan-elastic}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: titan-elastic-controller
  labels: {app.kubernetes.io/name: titan-elastic}
rules:  # No resourceNames: kustomize would take the name for the ConfigMap's, and add its hash.
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: titan-elastic-controller
  labels: {app.kubernetes.io/name: titan-elastic}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: titan-elastic-controller}
subjects:
  - {kind: ServiceAccount, name: titan-elastic-controller}
