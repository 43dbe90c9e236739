apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: convserve
  labels: { app.kubernetes.io/name: convserve }
spec:
  maxUnavailable: 1
  # A pod with a broken GPU must not hold up the repair of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: convserve }
