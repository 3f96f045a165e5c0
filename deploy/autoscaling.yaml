# One to four replicas of a GPU each, by the tokens that wait in their queues. docs/operations.md explains it.
http_options:
  host: 127.0.0.1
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
