# The lighthouse, gloo and NCCL have no authentication. See docs/trust.md.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: titan-elastic
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: titan-elastic}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: titan-elastic}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 29520}
