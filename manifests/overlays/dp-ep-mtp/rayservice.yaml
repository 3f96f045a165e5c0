# deploy/dp-ep-mtp.yaml, with the ingress on its own pods.
- op: add
  path: /spec/serveConfigV2
  value: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: outrider
        import_path: outrider.deploy.app:build
        args:
          model: zai-org/GLM-4.5-Air
          device: cuda
          max_model_len: 32768
          tensor_parallel_size: 2
          data_parallel_size: 4
          enable_expert_parallel: true
          speculative_config:
            method: mtp
            num_speculative_tokens: 2
          watchdog_config:
            timeout: 30
        deployments:
          - name: Ingress
            num_replicas: 1
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
