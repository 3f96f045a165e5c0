# Prefill and decode on replicas of their own, behind one endpoint. Each replica takes a GPU if the cluster has any.
# Run it with `make serve CONFIG=deploy/disaggregated.yaml`. docs/disaggregated-serving.md explains it.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: outrider
    import_path: outrider.deploy.disaggregated:build
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      max_model_len: 4096
      speculative_config:
        method: ngram
        num_speculative_tokens: 3
      kv_transfer_config:
        kv_connector: NixlConnector
      prefill:
        max_num_seqs: 4
      decode:
        max_num_seqs: 16
    deployments:
      - name: Prefill
        num_replicas: 1
      - name: Decode
        num_replicas: 1
