# DeepSeek-V3 with its MTP head, on two hosts of eight H200s, with RDMA between them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/eight-gpus
  - ../../components/rdma
patches:
  - target: {kind: RayService}
    path: rayservice.yaml
  - target: {name: outrider-cache}
    patch: '[{"op": "replace", "path": "/spec/resources/requests/storage", "value": "800Gi"}]'
