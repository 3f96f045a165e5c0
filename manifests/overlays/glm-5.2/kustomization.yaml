# GLM-5.2 in FP8 with its MTP head, on eight H200s, with KV transfers over RDMA.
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
    patch: '[{"op": "replace", "path": "/spec/resources/requests/storage", "value": "900Gi"}]'
