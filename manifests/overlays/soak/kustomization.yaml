# The eight GPUs with drills allowed, and a Job that soaks them. Keep other traffic away.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../dp-ep-mtp
  - job.yaml
patches:
  - target: {kind: RayService}
    path: rayservice.yaml
