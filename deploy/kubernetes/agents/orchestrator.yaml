apiVersion: v1
kind: Namespace
metadata:
  name: toolcell-agents
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolcell-orchestrator
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: toolcell-orchestrator
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: toolcell-orchestrator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: toolcell-orchestrator}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: orchestrator
          image: toolcell-orchestrator
          args: [agent-server, --listen, "0.0.0.0:7450", --certificate, /run/tls/tls.crt, --key, /run/tls/tls.key]
          env:
            - {name: TOOLCELL_ADDRESS, value: "dns:///toolcell-runtime.toolcell.svc:7443"}
            - {name: TOOLCELL_CA, value: /run/tls/ca.crt}
          # TOOLCELL_TOKEN, TOOLCELL_MODEL and the model's key.
          envFrom: [{secretRef: {name: toolcell-agents}}]
          ports:
            - {name: grpc, containerPort: 7450}
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/toolcell, readOnly: true}
            - {name: tls, mountPath: /run/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/toolcell}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: toolcell}}
        - {name: tls, secret: {secretName: toolcell-tls}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: toolcell-orchestrator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: toolcell-orchestrator}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: toolcell-orchestrator
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: toolcell-orchestrator}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
# Headless, so that a client sees every replica and spreads its calls over them.
apiVersion: v1
kind: Service
metadata:
  name: toolcell-orchestrator
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: toolcell-orchestrator}
  ports:
    - {name: grpc, port: 7450, appProtocol: grpc}
