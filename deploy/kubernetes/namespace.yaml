# Keep nothing else here: the right to create pods is the right to read the namespace's Secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: toolcell
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
