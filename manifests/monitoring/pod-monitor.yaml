# Any proxy gives the series of all replicas, so a second target would count each twice.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: outrider
spec:
  jobLabel: app
  selector:
    matchLabels: {app: outrider, component: head}
  podMetricsEndpoints:
    # A frozen replica holds up a scrape for 10 s.
    - {port: serve, path: /metrics, interval: 15s, scrapeTimeout: 14s}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outrider-prometheus
spec:
  podSelector:
    matchLabels: {app: outrider, component: head}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 8000}
