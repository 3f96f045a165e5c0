# Two groups that share the experts of a small model, on a CPU. Granite has no MTP head, so lookup drafts for it.
# Run it with `make serve CONFIG=deploy/dp-ep-laptop.yaml`. docs/fault-tolerance.md has a drill to try on it.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: outrider
    import_path: outrider.deploy.app:build
    args:
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      device: cpu
      max_model_len: 2048
      max_num_seqs: 8
      data_parallel_size: 2
      enable_expert_parallel: true
      enable_fault_injection: true
      speculative_config:
        method: ngram
        num_speculative_tokens: 3
        prompt_lookup_min: 2
        prompt_lookup_max: 4
      watchdog_config:
        timeout: 10
