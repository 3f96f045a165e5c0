# By default KubeRay upgrades by starting a second cluster, which would wait for GPUs for ever.
# With this it leaves the cluster alone. docs/kubernetes.md has the steps for a new image.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: '[{"op": "add", "path": "/spec/upgradeStrategy", "value": {"type": "None"}}]'
