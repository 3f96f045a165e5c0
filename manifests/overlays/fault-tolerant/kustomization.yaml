# The eight GPUs, for a cluster with none to spare: it serves on without its head, is upgraded in place, and is watched.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../dp-ep-mtp
  - ../../monitoring
components:
  - ../../components/gcs-fault-tolerance
  - ../../components/no-spare-gpus
