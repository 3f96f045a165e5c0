# The server for the soak in docs/performance.md. It is open to drills, so keep it on loopback.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: outrider.deploy.app:build
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      speculative_config:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        num_speculative_tokens: 3
        # At these sizes drafts seldom pay on a GPU, and would stop.
        enable_adaptive_verification: false
      batch_invariant: true
      max_model_len: 4096
      # Few enough for a burst to be preempted.
      num_gpu_blocks_override: 400
      api_key: [first, second]
      enable_fault_injection: true
      watchdog_config: {timeout: 10, max_restarts: 1000}
