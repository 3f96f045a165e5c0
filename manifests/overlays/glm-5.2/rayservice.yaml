# deploy/glm-5.2.yaml, with the ingress on its own pods.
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
          model: zai-org/GLM-5.2-FP8
          device: cuda
          max_model_len: 131072
          tensor_parallel_size: 8
          enable_auto_tool_choice: true
          tool_call_parser: glm47
          reasoning_parser: glm45
          speculative_config:
            method: mtp
            num_speculative_tokens: 3
          # To read from another Ray cluster, add its pods' network as kv_connector_extra_config.peers.
          kv_transfer_config:
            kv_connector: NixlConnector
            kv_role: kv_both
        deployments:
          - name: Ingress
            num_replicas: 1
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
