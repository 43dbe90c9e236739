apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: convserve
  labels: { app.kubernetes.io/name: convserve }
spec:
  serviceName: convserve
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: convserve }
  template:
    metadata:
      labels: { app.kubernetes.io/name: convserve }
    spec:
      # Above --drain-seconds.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # They would add variables that start with CONVSERVE_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # For an AMD GPU, the number of the group that owns /dev/kfd on the nodes, usually render:
        # supplementalGroups: [109]
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: convserve
          image: convserve
          env:
            # Not auto, which would fall back to the CPU.
            - { name: CONVSERVE_ENGINE, value: cudnn }
            - { name: CONVSERVE_DEVICE, value: all }
            # Probes come from the node.
            - { name: CONVSERVE_HEALTH_LISTEN, value: "0.0.0.0:50052" }
            - { name: CONVSERVE_TOKEN_FILE, value: /etc/convserve/tokens/tokens }
            # The default follows the node's cores, not the pod's share of them.
            - { name: CONVSERVE_FRONTENDS, value: "2" }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: lanes, containerPort: 50053 }
            - { name: health, containerPort: 50052 }
            - { name: metrics, containerPort: 9464 }
          # Ten minutes, for loading libraries and for --warm.
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # This service stays SERVING while the server replaces a worker by itself.
          livenessProbe:
            grpc: { port: 50052, service: liveness }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # The defaults of --inflight-bytes and --shared-bytes follow the memory limit.
            requests: { nvidia.com/gpu: 1, memory: 32Gi, cpu: 4 }
            limits: { nvidia.com/gpu: 1, memory: 32Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/convserve }
            # With no subPath, a change to the Secret reaches the running server.
            - { name: tokens, mountPath: /etc/convserve/tokens, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: tokens
          secret:
            secretName: convserve-tokens
            items: [{ key: tokens, path: tokens }]
            defaultMode: 288 # 0440
        - name: tmp
          emptyDir: { sizeLimit: 1Gi }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          # One identity's --job-bytes and --program-bytes, and the caches. Each further identity has its own quotas.
          requests: { storage: 128Gi }
