# One GPU computes prompts, and two decode. docs/disaggregated-serving.md explains it.
http_options:
  host: 127.0.0.1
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
