apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [service.yaml, statefulset.yaml, disruption-budget.yaml]
images:
  # Name the image that you have built and pushed.
  - name: convserve
    newName: convserve
    newTag: cuda
