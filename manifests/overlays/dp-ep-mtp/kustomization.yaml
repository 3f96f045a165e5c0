# A mixture of experts with its MTP head, on eight GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/eight-gpus
patches:
  - target: {kind: RayService}
    path: rayservice.yaml
  - target: {name: outrider-cache}
    patch: '[{"op": "replace", "path": "/spec/resources/requests/storage", "value": "300Gi"}]'
