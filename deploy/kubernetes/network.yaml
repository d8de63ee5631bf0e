# Policies only ever add to what is allowed, so no other one in this namespace may select sandboxes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolcell-runtime
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: toolcell-runtime}
  policyTypes: [Ingress, Egress]
  ingress:
    # Callers, who must still authenticate.
    - ports: [{port: grpc}]
    - ports: [{port: peers}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: toolcell-runtime}
    - ports: [{port: metrics}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
  # The API server, PostgreSQL, and the hosts that tools are granted, which the broker checks.
  egress: [{}]
