# DeepSeek-V3 and its MTP head on two hosts of eight H200s, at DP16+EP.
# It passes `outrider check`, and has never been run.
http_options:
  host: 127.0.0.1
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
