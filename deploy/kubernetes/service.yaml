# Headless, since a resident tensor lives in one pod. Clients list the pods, and the SDK spreads calls over them:
# CONVSERVE_ADDRESS=convserve-0.convserve:50051,convserve-1.convserve:50051
apiVersion: v1
kind: Service
metadata:
  name: convserve
  labels: { app.kubernetes.io/name: convserve }
spec:
  clusterIP: None
  # A pod keeps its name while it replaces a worker, so that clients return at once and Prometheus goes on scraping.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: convserve }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: lanes, port: 50053, targetPort: lanes }
    - { name: metrics, port: 9464, targetPort: metrics }
