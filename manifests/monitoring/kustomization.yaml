# For the Prometheus operator, and for a Grafana that loads dashboards from labelled ConfigMaps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pod-monitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: outrider-dashboard
    files: [outrider.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
