# A model pod takes a whole host of eight GPUs, so that their exchanges stay on NVLink.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
        value:
          requests: {cpu: "48", memory: 384Gi, nvidia.com/gpu: "8"}
          limits: {cpu: "48", memory: 384Gi, nvidia.com/gpu: "8"}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/0/emptyDir/sizeLimit
        value: 32Gi
