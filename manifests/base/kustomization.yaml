# Not for use by itself: an overlay adds the Serve config, and sizes the model's pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rayservice.yaml
  - volumes.yaml
  - network-policy.yaml
