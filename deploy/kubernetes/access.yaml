apiVersion: v1
kind: ServiceAccount
metadata:
  name: toolcell-runtime
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: toolcell-runtime
rules:
  - apiGroups: [""]
    resources: [pods]
    # `patch` marks a pod that is in use, so that a node autoscaler does not evict it.
    verbs: [create, get, list, watch, patch, delete]
  # A WebSocket opens with GET, and some releases check it as `create` too.
  - apiGroups: [""]
    resources: [pods/attach]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: toolcell-runtime
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: toolcell-runtime}
subjects:
  - {kind: ServiceAccount, name: toolcell-runtime}
