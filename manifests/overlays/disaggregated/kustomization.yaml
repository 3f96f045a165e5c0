# Disaggregated serving, on three GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayService}
    path: rayservice.yaml
