apiVersion: apps/v1
kind: Deployment
metadata:
  name: toolcell-runtime
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: toolcell-runtime}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: toolcell-runtime}
    spec:
      serviceAccountName: toolcell-runtime
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: toolcell-runtime}
      containers:
        - name: runtime
          image: toolcell-runtime
          env:
            # Sandboxes are owned by this pod, and deleted with it.
            - name: TOOLCELL_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: TOOLCELL_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: TOOLCELL_PEER_ADDRESS, value: "$(POD_IP):7444"}
            - {name: TOOLCELL_HEALTH_ADDRESS, value: "0.0.0.0:7445"}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: peers, containerPort: 7444}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            grpc: {port: 7445, service: liveness}
            periodSeconds: 2
            failureThreshold: 900 # A start after an upgrade migrates the store, which can be slow.
          livenessProbe:
            grpc: {port: 7445, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 7445}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/toolcell, readOnly: true}
            - {name: tls, mountPath: /run/tls, readOnly: true}
            - {name: store, mountPath: /run/store, readOnly: true}
            - {name: keys, mountPath: /run/keys, readOnly: true}
            - {name: state, mountPath: /var/lib/toolcell}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: toolcell}}
        - {name: tls, secret: {secretName: toolcell-tls}}
        - {name: store, secret: {secretName: toolcell-store}}
        - {name: keys, secret: {secretName: toolcell-keys}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: toolcell-runtime
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: toolcell-runtime}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: toolcell-runtime
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: toolcell-runtime}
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
  name: toolcell-runtime
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: toolcell-runtime}
  ports:
    - {name: grpc, port: 7443, appProtocol: grpc}
