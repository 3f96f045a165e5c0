# NCCL, gloo, UCX and the ranks' meeting store are not authenticated, and take any free port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outrider-internal
spec:
  podSelector:
    matchLabels: {app: outrider}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: outrider}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outrider-operator
spec:
  podSelector:
    matchLabels: {app: outrider, component: head}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
        - {port: 8000}
---
# The API is open unless the Secret has a VLLM_API_KEY. Name your gateway's namespace here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outrider-clients
spec:
  podSelector:
    matchLabels: {app: outrider, component: ingress}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - {port: 8000}
