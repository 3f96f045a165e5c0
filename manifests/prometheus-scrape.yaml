# A Prometheus configuration that scrapes the server of deploy/quickstart.yaml.
scrape_configs:
  - job_name: outrider
    static_configs:
      - targets: ["127.0.0.1:8000"]
