# GLM-4.5-Air and its MTP head on eight GPUs: four groups of two ranks, with the experts spread over all eight.
# A group stays on one host, and the groups may be on several.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: outrider
    import_path: outrider.deploy.app:build
    args:
      model: zai-org/GLM-4.5-Air
      device: cuda
      max_model_len: 32768
      tensor_parallel_size: 2
      data_parallel_size: 4
      enable_expert_parallel: true
      speculative_config:
        method: mtp
        num_speculative_tokens: 2
      watchdog_config:
        timeout: 30
