# deploy/one-gpu.yaml, with the ingress on its own pods.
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
          model: Qwen/Qwen3-8B
          device: cuda
          max_model_len: 16384
          speculative_config:
            method: ngram
            num_speculative_tokens: 4
        deployments:
          - name: Ingress
            num_replicas: 1
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
