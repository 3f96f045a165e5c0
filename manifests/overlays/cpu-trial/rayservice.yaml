# deploy/quickstart.yaml, with the ingress on its own pods.
- op: add
  path: /spec/serveConfigV2
  value: |
    http_options:
      host: 0.0.0.0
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
        deployments:
          - name: Ingress
            num_replicas: 1
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    requests: {cpu: "2", memory: 8Gi}
    limits: {cpu: "2", memory: 8Gi}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/0/emptyDir/sizeLimit
  value: 1Gi
- op: remove
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/tolerations
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources/requests/cpu
  value: 500m
