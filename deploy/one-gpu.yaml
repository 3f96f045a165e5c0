# A dense model on one GPU, with lookup drafting.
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
