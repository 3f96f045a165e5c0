# A small model on CPUs, for a cluster of one node such as kind's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayService}
    path: rayservice.yaml
  - target: {kind: PersistentVolumeClaim}
    patch: '[{"op": "replace", "path": "/spec/accessModes", "value": ["ReadWriteOnce"]}]'
  - target: {name: outrider-cache}
    patch: '[{"op": "replace", "path": "/spec/resources/requests/storage", "value": "5Gi"}]'
