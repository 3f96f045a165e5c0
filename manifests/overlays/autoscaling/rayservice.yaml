# deploy/autoscaling.yaml, with the ingress on its own pods.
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
          - name: Model
            user_config:
              target_queued_tokens: 16384
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              upscale_delay_s: 30
              downscale_delay_s: 600
              policy:
                policy_function: outrider.deploy.autoscaling:by_queued_tokens
          - name: Ingress
            num_replicas: 1
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
# Serve asks for replicas, and Ray's autoscaler adds a pod for each.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/maxReplicas
  value: 4
