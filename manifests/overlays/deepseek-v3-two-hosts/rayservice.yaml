# deploy/deepseek-v3-two-hosts.yaml, with the ingress on its own pods.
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
          model: deepseek-ai/DeepSeek-V3
          device: cuda
          max_model_len: 131072
          data_parallel_size: 16
          enable_expert_parallel: true
          enable_auto_tool_choice: true
          tool_call_parser: deepseek_v3
          speculative_config:
            method: mtp
            num_speculative_tokens: 2
        deployments:
          - name: Ingress
            num_replicas: 1
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/replicas
  value: 2
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/minReplicas
  value: 2
