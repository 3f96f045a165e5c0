# SmolLM2-360M drafted by SmolLM2-135M and by lookup, on a GPU if there is one. Run it with `make serve`.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: outrider
    import_path: outrider.deploy.app:build
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      max_model_len: 4096
      speculative_config:
        method: draft_model
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        lookup: suffix
        num_speculative_tokens: 4
