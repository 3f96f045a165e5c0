# A dense model over two GPUs of one host, with lookup drafting.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: outrider
    import_path: outrider.deploy.app:build
    args:
      model: Qwen/Qwen3-32B
      device: cuda
      tensor_parallel_size: 2
      speculative_config:
        method: ngram
        num_speculative_tokens: 4
