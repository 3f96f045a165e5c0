# RDMA between the model's pods. List it after a component that replaces their resources.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # Use the name that your cluster's RDMA device plug-in advertises.
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources/requests/rdma~1ib
        value: "1"
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources/limits/rdma~1ib
        value: "1"
  # RDMA locks memory. Kubernetes gives an added capability only to root, so IPC_LOCK would do nothing for user 1000.
  # If your nodes' container runtime has no limit on locked memory, remove this patch.
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/securityContext
        value:
          runAsNonRoot: false
          runAsUser: 0
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL], add: [IPC_LOCK]}
