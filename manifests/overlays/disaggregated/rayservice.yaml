# deploy/disaggregated-gpu.yaml, with the ingress on its own pods.
- op: add
  path: /spec/serveConfigV2
  value: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: outrider
        import_path: outrider.deploy.disaggregated:build
        args:
          model: Qwen/Qwen3-8B
          device: cuda
          max_model_len: 16384
          speculative_config:
            method: ngram
            num_speculative_tokens: 4
          kv_transfer_config:
            kv_connector: NixlConnector
        deployments:
          - name: Prefill
            num_replicas: 1
          - name: Decode
            num_replicas: 2
          - name: Ingress
            num_replicas: 1
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
# A pod for each replica of Prefill and of Decode. Without an RDMA device, caches move between them over TCP.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/replicas
  value: 3
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/minReplicas
  value: 3
