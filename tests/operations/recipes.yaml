# The launches of github.com/vllm-project/recipes for NVIDIA cards, and what `outrider check` says of each.
# Left out: launches for other hardware, with images, or for several hosts, except Kimi-K2's, which has no other.

# `config` is a folder of the published configs. With `changes`, its config.json alone is used, with those keys replaced.
# `match` says how near that is to the checkpoint's:
#   own       it is the checkpoint's
#   shape     another checkpoint's, of the same architecture and sizes
#   rebuilt   the sizes are right, and `changes` supplies sizes or a format that no published config has
#   stand-in  only of the same family, so the memory is not planned
formats:
  fp8: &fp8 {quantization_config: {quant_method: fp8, activation_scheme: dynamic, weight_block_size: [128, 128]}}
  fp8 by channel: &fp8_by_channel
    quantization_config:
      quant_method: compressed-tensors
      format: float-quantized
      config_groups: {group_0: {targets: [Linear], weights: {type: float, num_bits: 8, strategy: channel, symmetric: true}}}
  int4: &int4
    quantization_config:
      quant_method: compressed-tensors
      format: pack-quantized
      config_groups: {group_0: {targets: [Linear], weights: {type: int, num_bits: 4, strategy: group, group_size: 32, symmetric: true}}}
  awq: &awq {quantization_config: {quant_method: awq, bits: 4}}
  gptq: &gptq {quantization_config: {quant_method: gptq, bits: 4}}
  modelopt fp8: &modelopt_fp8 {quantization_config: {quant_method: modelopt, quant_algo: FP8}}
  nvfp4: &nvfp4 {quantization_config: {quant_method: modelopt, quant_algo: NVFP4}}

sizes:
  GLM-4.5-Air: &glm_air
    {architectures: [Glm4MoeForCausalLM], model_type: glm4_moe, torch_dtype: bfloat16, vocab_size: 151552, hidden_size: 4096,
     num_hidden_layers: 46, num_attention_heads: 96, num_key_value_heads: 8, head_dim: 128, attention_bias: true,
     partial_rotary_factor: 0.5, intermediate_size: 10944, first_k_dense_replace: 1, moe_intermediate_size: 1408,
     n_routed_experts: 128, n_shared_experts: 1, num_experts_per_tok: 8, num_nextn_predict_layers: 1, max_position_embeddings: 131072}
  GLM-4.5: &glm
    {<<: *glm_air, hidden_size: 5120, num_hidden_layers: 92, use_qk_norm: true, intermediate_size: 12288,
     first_k_dense_replace: 3, moe_intermediate_size: 1536, n_routed_experts: 160}

models:
  Qwen/Qwen2.5-32B:
    config: Qwen--Qwen2.5-7B
    match: rebuilt
    changes: {hidden_size: 5120, intermediate_size: 27648, num_hidden_layers: 64, max_window_layers: 64, num_attention_heads: 40, num_key_value_heads: 8}
  Qwen/Qwen3-4B: {config: Qwen--Qwen3-8B, match: stand-in}
  Qwen/Qwen3-8B: {config: Qwen--Qwen3-8B, match: own}
  Qwen/Qwen3-14B-FP8: {config: Qwen--Qwen3-32B-FP8, match: stand-in}
  Qwen/Qwen3-30B-A3B: {config: Qwen--Qwen3-30B-A3B, match: own}
  Qwen/Qwen3-32B: {config: Qwen--Qwen3-32B, match: own}
  Qwen/Qwen3-32B-FP8: {config: Qwen--Qwen3-32B-FP8, match: own}
  Qwen/Qwen3-32B-AWQ: {config: Qwen--Qwen3-32B, match: rebuilt, changes: *awq}
  Qwen/Qwen3-235B-A22B-FP8: {config: Qwen--Qwen3-235B-A22B-FP8, match: own}
  Qwen/Qwen3-235B-A22B-Instruct-2507:
    {config: Qwen--Qwen3-235B-A22B-FP8, match: rebuilt, changes: {quantization_config: null, max_position_embeddings: 262144}}
  Qwen/Qwen3Guard-Gen-0.6B: {config: Qwen--Qwen3-8B, match: stand-in}
  Qwen/Qwen3Guard-Gen-8B: {config: Qwen--Qwen3-8B, match: shape}
  Qwen/Qwen3-Coder-480B-A35B-Instruct: {config: Qwen--Qwen3-Coder-480B-A35B-Instruct, match: own}
  Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8: {config: Qwen--Qwen3-Coder-480B-A35B-Instruct, match: rebuilt, changes: *fp8}
  Qwen/Qwen3-Next-80B-A3B-Instruct: {config: Qwen--Qwen3-Next-80B-A3B-Instruct, match: own}
  Qwen/Qwen3-Next-80B-A3B-Instruct-FP8: {config: Qwen--Qwen3-Next-80B-A3B-Instruct, match: rebuilt, changes: *fp8}
  Qwen/Qwen3.5-0.8B: {config: Qwen--Qwen3.5-27B, match: stand-in}
  Qwen/Qwen3.5-2B: {config: Qwen--Qwen3.5-27B, match: stand-in}
  Qwen/Qwen3.5-4B: {config: Qwen--Qwen3.5-27B, match: stand-in}
  Qwen/Qwen3.5-9B: {config: Qwen--Qwen3.5-27B, match: stand-in}
  Qwen/Qwen3.5-27B: {config: Qwen--Qwen3.5-27B, match: own}
  Qwen/Qwen3.5-27B-FP8: {config: Qwen--Qwen3.5-27B, match: rebuilt, changes: *fp8}
  Qwen/Qwen3.5-27B-GPTQ-Int4: {config: Qwen--Qwen3.5-27B, match: rebuilt, changes: *gptq}
  Qwen/Qwen3.5-35B-A3B: {config: Qwen--Qwen3.5-35B-A3B, match: own}
  Qwen/Qwen3.5-35B-A3B-FP8: {config: Qwen--Qwen3.5-35B-A3B, match: rebuilt, changes: *fp8}
  Qwen/Qwen3.5-122B-A10B: {config: Qwen--Qwen3.5-397B-A17B, match: stand-in}
  Qwen/Qwen3.5-122B-A10B-FP8: {config: Qwen--Qwen3.5-397B-A17B, match: stand-in, changes: *fp8}
  Qwen/Qwen3.5-397B-A17B: {config: Qwen--Qwen3.5-397B-A17B, match: own}
  Qwen/Qwen3.5-397B-A17B-FP8: {config: Qwen--Qwen3.5-397B-A17B, match: rebuilt, changes: *fp8}
  Qwen/Qwen3.6-27B: {config: Qwen--Qwen3.5-27B, match: shape}
  Qwen/Qwen3.6-27B-FP8: {config: nvidia--Qwen3.6-27B-NVFP4, match: rebuilt, changes: *fp8}
  Qwen/Qwen3.6-35B-A3B: {config: Qwen--Qwen3.5-35B-A3B, match: shape}
  Qwen/Qwen3.6-35B-A3B-FP8: {config: nvidia--Qwen3.6-35B-A3B-NVFP4, match: rebuilt, changes: *fp8}
  baidu/ERNIE-4.5-21B-A3B-PT: {config: baidu--ERNIE-4.5-21B-A3B-PT, match: rebuilt, changes: {num_nextn_predict_layers: 1}}
  # The 21B's 20 heads cannot be cut in eight.
  baidu/ERNIE-4.5-300B-A47B-PT:
    config: baidu--ERNIE-4.5-21B-A3B-PT
    match: stand-in
    changes: {num_nextn_predict_layers: 1, hidden_size: 8192, num_attention_heads: 64, num_key_value_heads: 8}
  deepseek-ai/DeepSeek-R1: {config: deepseek-ai--DeepSeek-R1, match: own}
  deepseek-ai/DeepSeek-R1-0528: {config: deepseek-ai--DeepSeek-R1, match: shape}
  deepseek-ai/DeepSeek-V3: {config: deepseek-ai--DeepSeek-V3, match: own}
  deepseek-ai/DeepSeek-V3.1: {config: deepseek-ai--DeepSeek-V3.1, match: own}
  deepseek-ai/DeepSeek-V3.2: {config: deepseek-ai--DeepSeek-V3.2, match: own}
  deepseek-ai/DeepSeek-V3.2-Exp: {config: deepseek-ai--DeepSeek-V3.2, match: shape}
  meta-llama/Llama-3.1-8B-Instruct: {config: meta-llama--Meta-Llama-3.1-8B, match: shape}
  meta-llama/Llama-3.3-70B-Instruct: {config: meta-llama--Meta-Llama-3.1-70B, match: shape}
  moonshotai/Kimi-K2-Instruct: {config: moonshotai--Kimi-K2-Instruct, match: own}
  moonshotai/Kimi-K2-Thinking: {config: moonshotai--Kimi-K2-Instruct, match: rebuilt, changes: *int4}
  nvidia/DeepSeek-R1-FP4: {config: deepseek-ai--DeepSeek-R1, match: rebuilt, changes: *nvfp4}
  nvidia/GLM-5.2-NVFP4: {config: nvidia--GLM-5.2-NVFP4, match: own}
  nvidia/Llama-3.3-70B-Instruct-FP8: {config: nvidia--Llama-3.1-70B-Instruct-FP8, match: shape}
  nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16: {config: nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16, match: stand-in}
  nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16: {config: nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16, match: own}
  nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8: {config: nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16, match: rebuilt, changes: *modelopt_fp8}
  nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16: {config: nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8, match: shape, changes: {}}
  nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8: {config: nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8, match: own}
  nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16: {config: nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16, match: own}
  nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16:
    {config: nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4, match: rebuilt, changes: {max_position_embeddings: 262144}}
  nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4: {config: nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4, match: own}
  nvidia/NVIDIA-Nemotron-Nano-9B-v2: {config: nvidia--Nemotron-H-56B-Base-8K, match: stand-in, changes: {max_position_embeddings: 131072}}
  nvidia/Qwen3.5-397B-A17B-NVFP4: {config: Qwen--Qwen3.5-397B-A17B, match: rebuilt, changes: *nvfp4}
  nvidia/Qwen3.6-27B-NVFP4: {config: nvidia--Qwen3.6-27B-NVFP4, match: own}
  nvidia/Qwen3.6-35B-A3B-NVFP4: {config: nvidia--Qwen3.6-35B-A3B-NVFP4, match: own}
  zai-org/GLM-4.5: {match: rebuilt, changes: *glm}
  zai-org/GLM-4.5-Air-FP8: {match: rebuilt, changes: {<<: [*glm_air, *fp8_by_channel]}}
  zai-org/GLM-4.5-FP8: {match: rebuilt, changes: {<<: [*glm, *fp8_by_channel]}}
  zai-org/GLM-4.6-FP8: &glm_46 {match: rebuilt, changes: {<<: [*glm, *fp8_by_channel], max_position_embeddings: 202752}}
  zai-org/GLM-4.7-FP8: *glm_46
  zai-org/GLM-5-FP8: {config: zai-org--GLM-5-FP8, match: own}
  zai-org/GLM-5.1-FP8: {config: zai-org--GLM-5.1-FP8, match: own}
  zai-org/GLM-5.2-FP8: {config: zai-org--GLM-5.2-FP8, match: own}
  zai-org/GLM-5.3: {config: zai-org--GLM-5.2-FP8, match: shape}

# What the flags name beside the model, and the published file that takes its place.
files:
  RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3: SpecForge--llama3-8B-eagle3
  examples/tool_chat_template_deepseekr1.jinja: deepseek-ai--DeepSeek-R1/vllm_tool_template.jinja
  examples/tool_chat_template_deepseekv31.jinja: deepseek-ai--DeepSeek-V3.1/vllm_tool_template.jinja

# Heads without a published config. Only what must fit the target is known, and the other sizes are typical ones.
guessed_heads:
  RedHatAI/GLM-5.2-speculator.dspark:
    speculators_model_type: dspark
    mask_token_id: 1
    aux_hidden_state_layer_ids: [2, 20, 39, 57, 75]
    transformer_layer_config:
      {model_type: qwen3, vocab_size: 154880, hidden_size: 6144, intermediate_size: 12288, num_hidden_layers: 5,
       num_attention_heads: 64, num_key_value_heads: 8, head_dim: 128}

config_files:
  Llama3.3_Hopper.yaml: {kv-cache-dtype: fp8, async-scheduling: true, no-enable-prefix-caching: true, max-num-batched-tokens: 8192}

# By path in the repository. A launch is a command of the recipe's guide, or is put together from its lists of arguments.
# `gib` is the card that the recipe names, or 80 where it names none.
# `result` is `passes`, or a phrase for each missing feature.
recipes:
  DeepSeek/DeepSeek-V3.md:
    - model: deepseek-ai/DeepSeek-R1-0528
      flags: --trust-remote-code --tensor-parallel-size 8 --enable_expert_parallel
      gib: 141
      result: passes
    - model: nvidia/DeepSeek-R1-FP4
      flags: --trust-remote-code --tensor-parallel-size 4 --enable_expert_parallel
      gib: 180
      result: passes
  DeepSeek/DeepSeek-V3_1.md:
    - model: deepseek-ai/DeepSeek-V3.1
      flags: --enable-expert-parallel --tensor-parallel-size 8 --served-model-name ds31
      gib: 141
      result: passes
    - model: deepseek-ai/DeepSeek-V3.1
      flags: >-
        --enable-expert-parallel --tensor-parallel-size 8 --served-model-name ds31 --enable-auto-tool-choice
        --tool-call-parser deepseek_v31 --chat-template examples/tool_chat_template_deepseekv31.jinja
      gib: 141
      result: passes
  DeepSeek/DeepSeek-V3_2.md:
    - model: deepseek-ai/DeepSeek-V3.2
      flags: >-
        --tensor-parallel-size 8 --tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32
        --reasoning-parser deepseek_v3
      gib: 141
      result: passes
  DeepSeek/DeepSeek-V3_2-Exp.md:
    - model: deepseek-ai/DeepSeek-V3.2-Exp
      flags: -dp 8 --enable-expert-parallel
      gib: 141
      result: passes
    - model: deepseek-ai/DeepSeek-V3.2-Exp
      flags: -tp 8
      gib: 141
      result: passes
  Ernie/Ernie4.5.md:
    - model: baidu/ERNIE-4.5-21B-A3B-PT
      gib: 80
      result: passes
    - model: baidu/ERNIE-4.5-21B-A3B-PT
      flags: >-
        --speculative-config '{"method": "ernie_mtp", "model": "baidu/ERNIE-4.5-21B-A3B-PT", "num_speculative_tokens": 1}'
      gib: 80
      result: passes
    - model: baidu/ERNIE-4.5-300B-A47B-PT
      flags: --tensor-parallel-size 8 --gpu-memory-utilization=0.95 --quantization fp8
      gib: 80
      result: passes
    - model: baidu/ERNIE-4.5-300B-A47B-PT
      flags: >-
        --tensor-parallel-size 8 --gpu-memory-utilization=0.95 --quantization fp8
        --speculative-config '{"method": "ernie_mtp", "model": "baidu/ERNIE-4.5-300B-A47B-PT", "num_speculative_tokens": 1}'
      gib: 80
      result: passes
  GLM/GLM.md:
    - model: zai-org/GLM-4.5-Air-FP8
      flags: --tensor-parallel-size 8 --tool-call-parser glm45 --reasoning-parser glm45 --enable-auto-tool-choice
      gib: 80
      result: passes
    - model: zai-org/GLM-4.7-FP8
      flags: >-
        --tensor-parallel-size 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1
        --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice
      gib: 141
      result: passes
  GLM/GLM5.md:
    - model: zai-org/GLM-5-FP8
      flags: >-
        --tensor-parallel-size 8 --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice
        --served-model-name glm-5-fp8
      gib: 141
      result: passes
    - model: zai-org/GLM-5-FP8
      flags: >-
        --tensor-parallel-size 8 --speculative-config.method mtp --speculative-config.num_speculative_tokens 3
        --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-5-fp8
      gib: 141
      result: passes
  Llama/Llama3.3-70B.md:
    - model: nvidia/Llama-3.3-70B-Instruct-FP8
      flags: --config Llama3.3_Hopper.yaml --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240
      gib: 141
      result: passes
  NVIDIA/Nemotron-3-Nano-30B-A3B.md:
    - model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
      flags: --trust-remote-code --async-scheduling --kv-cache-dtype auto --tensor-parallel-size 1
      gib: 141
      result: passes
    - model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8
      flags: --trust-remote-code --async-scheduling --kv-cache-dtype fp8 --tensor-parallel-size 1
      gib: 141
      result: passes
  Qwen/Qwen3-Coder-480B-A35B.md:
    - model: Qwen/Qwen3-Coder-480B-A35B-Instruct
      flags: --tensor-parallel-size 8 --max-model-len 32000 --enable-auto-tool-choice --tool-call-parser qwen3_coder
      gib: 141
      result: passes
    - model: Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8
      flags: >-
        --max-model-len 131072 --enable-expert-parallel --data-parallel-size 8 --enable-auto-tool-choice
        --tool-call-parser qwen3_coder
      gib: 141
      result: passes
  Qwen/Qwen3-Next.md:
    - model: Qwen/Qwen3-Next-80B-A3B-Instruct
      flags: --tensor-parallel-size 4 --served-model-name qwen3-next
      gib: 141
      result: passes
    - model: Qwen/Qwen3-Next-80B-A3B-Instruct
      flags: >-
        --tensor-parallel-size 4 --served-model-name qwen3-next --enable-auto-tool-choice --tool-call-parser hermes
      gib: 80
      result: passes
    - model: Qwen/Qwen3-Next-80B-A3B-Instruct
      flags: >-
        --tokenizer-mode auto --gpu-memory-utilization 0.8
        --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}' --tensor-parallel-size 4
        --no-enable-chunked-prefill
      gib: 141
      result: passes
  Qwen/Qwen3.5.md:
    - model: Qwen/Qwen3.6-35B-A3B
      flags: --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3
      gib: 141
      result: passes
    - model: Qwen/Qwen3.6-35B-A3B
      flags: >-
        --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'
      gib: 141
      result: passes
    - model: Qwen/Qwen3.5-397B-A17B
      flags: --tensor-parallel-size 8 --reasoning-parser qwen3 --enable-prefix-caching
      gib: 141
      result: passes
    - model: Qwen/Qwen3.5-397B-A17B-FP8
      flags: -dp 8 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching
      gib: 141
      result: passes
    - model: Qwen/Qwen3.5-397B-A17B-FP8
      flags: >-
        --tensor-parallel-size 8 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'
        --reasoning-parser qwen3
      gib: 141
      result: passes
    - model: nvidia/Qwen3.5-397B-A17B-NVFP4
      flags: -dp 4 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching
      gib: 180
      result: passes
  Qwen/Qwen3Guard-Gen.md:
    - model: Qwen/Qwen3Guard-Gen-0.6B
      flags: --host 0.0.0.0 --max-model-len 32768
      gib: 80
      result: passes
  moonshotai/Kimi-K2.md:
    - model: moonshotai/Kimi-K2-Instruct
      flags: >-
        --trust-remote-code --tokenizer-mode auto --tensor-parallel-size 8 --pipeline-parallel-size 2
        --dtype bfloat16 --quantization fp8 --max-model-len 2048 --max-num-seqs 1 --max-num-batched-tokens 1024
        --enable-chunked-prefill --disable-log-requests --kv-cache-dtype fp8
      gib: 80
      result: passes
  moonshotai/Kimi-K2-Think.md:
    - model: moonshotai/Kimi-K2-Thinking
      flags: >-
        --tensor-parallel-size 8 --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2
        --trust-remote-code
      gib: 141
      result: passes
    - model: moonshotai/Kimi-K2-Thinking
      flags: >-
        --tensor-parallel-size 8 --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2
        --trust-remote-code --decode-context-parallel-size 8
      gib: 141
      result: ["no context parallelism"]
  models/Qwen/Qwen2.5-32B.yaml:
    - model: Qwen/Qwen2.5-32B
      flags: --host 0.0.0.0 --port 8000 --tensor-parallel-size 2
      gib: 80
      result: passes
  models/Qwen/Qwen3-4B.yaml:
    - model: Qwen/Qwen3-4B
      flags: --host 0.0.0.0 --port 8000
      gib: 80
      result: passes
  models/Qwen/Qwen3-8B.yaml:
    - model: Qwen/Qwen3-8B
      flags: >-
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
        --hf-overrides '{"rope_parameters":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'
        --max-model-len 131072
      gib: 80
      result: passes
  models/Qwen/Qwen3-14B.yaml:
    - model: Qwen/Qwen3-14B-FP8
      flags: --enable-auto-tool-choice --tool-call-parser hermes
      gib: 80
      result: passes
  models/Qwen/Qwen3-30B-A3B.yaml:
    - model: Qwen/Qwen3-30B-A3B
      flags: --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
      gib: 80
      result: passes
  models/Qwen/Qwen3-32B.yaml:
    - model: Qwen/Qwen3-32B
      flags: --host 0.0.0.0 --port 8000 --tensor-parallel-size 2
      gib: 80
      result: passes
    - model: Qwen/Qwen3-32B-FP8
      flags: >-
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
        --hf-overrides '{"rope_parameters":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'
        --max-model-len 131072
      gib: 80
      result: passes
    - model: Qwen/Qwen3-32B-AWQ
      flags: --quantization awq
      gib: 24
      result: ["too little memory"]
  models/Qwen/Qwen3-235B-A22B-Instruct-2507.yaml:
    - model: Qwen/Qwen3-235B-A22B-Instruct-2507
      flags: --trust-remote-code --tensor-parallel-size 4 --enable-auto-tool-choice --tool-call-parser hermes
      gib: 141
      result: passes
    - model: Qwen/Qwen3-235B-A22B-FP8
      flags: --trust-remote-code --tensor-parallel-size 4 --enable-auto-tool-choice --tool-call-parser hermes
      gib: 141
      result: passes
  models/Qwen/Qwen3-Coder-480B-A35B-Instruct.yaml:
    - model: Qwen/Qwen3-Coder-480B-A35B-Instruct
      flags: >-
        --max-model-len 32000 --enable-expert-parallel --tensor-parallel-size 8 --enable-auto-tool-choice
        --tool-call-parser qwen3_coder
      gib: 141
      result: passes
    - model: Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8
      flags: >-
        --max-model-len 131072 --enable-expert-parallel --data-parallel-size 8 --enable-auto-tool-choice
        --tool-call-parser qwen3_coder
      gib: 141
      result: passes
  models/Qwen/Qwen3-Next-80B-A3B-Instruct.yaml:
    - model: Qwen/Qwen3-Next-80B-A3B-Instruct
      flags: >-
        --tensor-parallel-size 4 --served-model-name qwen3-next --enable-prefix-caching
        --compilation_config.cudagraph_mode=PIECEWISE
      gib: 141
      result: passes
    - model: Qwen/Qwen3-Next-80B-A3B-Instruct-FP8
      flags: --tensor-parallel-size 4 --moe-backend flashinfer_trtllm --attention-backend FLASH_ATTN
      gib: 180
      result: passes
    - model: Qwen/Qwen3-Next-80B-A3B-Instruct
      flags: >-
        --tokenizer-mode auto --gpu-memory-utilization 0.8
        --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}' --tensor-parallel-size 4
        --no-enable-chunked-prefill
      gib: 80
      result: passes
  models/Qwen/Qwen3.5-0.8B.yaml:
    - model: Qwen/Qwen3.5-0.8B
      flags: --max-model-len 262144 --reasoning-parser qwen3
      gib: 80
      result: passes
  models/Qwen/Qwen3.5-2B.yaml:
    - model: Qwen/Qwen3.5-2B
      flags: --max-model-len 262144 --reasoning-parser qwen3
      gib: 8
      result: passes
  models/Qwen/Qwen3.5-4B.yaml:
    - model: Qwen/Qwen3.5-4B
      flags: --max-model-len 262144 --reasoning-parser qwen3
      gib: 16
      result: passes
  models/Qwen/Qwen3.5-9B.yaml:
    - model: Qwen/Qwen3.5-9B
      flags: >-
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}' --reasoning-parser qwen3
      gib: 24
      result: passes
  models/Qwen/Qwen3.5-27B.yaml:
    - model: Qwen/Qwen3.5-27B-FP8
      flags: --max-model-len 262144 --reasoning-parser qwen3
      gib: 80
      result: passes
    - model: Qwen/Qwen3.5-27B
      flags: --tensor-parallel-size 2 --max-model-len 262144 --reasoning-parser qwen3
      gib: 80
      result: passes
    - model: Qwen/Qwen3.5-27B-FP8
      flags: >-
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}' --reasoning-parser qwen3
      gib: 80
      result: passes
    - model: Qwen/Qwen3.5-27B-FP8
      flags: --language-model-only --reasoning-parser qwen3 --enable-prefix-caching
      gib: 80
      result: passes
    - model: Qwen/Qwen3.5-27B-GPTQ-Int4
      flags: --trust-remote-code --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
      gib: 24
      result: ["too little memory"]
  models/Qwen/Qwen3.5-35B-A3B.yaml:
    - model: Qwen/Qwen3.5-35B-A3B-FP8
      flags: --max-model-len 262144 --reasoning-parser qwen3
      gib: 80
      result: passes
    - model: Qwen/Qwen3.5-35B-A3B
      flags: --tensor-parallel-size 2 --max-model-len 262144 --reasoning-parser qwen3
      gib: 141
      result: passes
    - model: Qwen/Qwen3.5-35B-A3B-FP8
      flags: >-
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}' --reasoning-parser qwen3
      gib: 80
      result: passes
  models/Qwen/Qwen3.5-122B-A10B.yaml:
    - model: Qwen/Qwen3.5-122B-A10B
      flags: --tensor-parallel-size 4 --max-model-len 262144 --reasoning-parser qwen3
      gib: 141
      result: passes
    - model: Qwen/Qwen3.5-122B-A10B-FP8
      flags: -dp 4 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching
      gib: 141
      result: passes
    - model: Qwen/Qwen3.5-122B-A10B-FP8
      flags: >-
        --tensor-parallel-size 2 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'
        --reasoning-parser qwen3
      gib: 141
      result: passes
  models/Qwen/Qwen3.5-397B-A17B.yaml:
    - model: Qwen/Qwen3.5-397B-A17B
      flags: >-
        --trust-remote-code --tensor-parallel-size 8 --moe-backend flashinfer_trtllm --enable-auto-tool-choice
        --tool-call-parser qwen3_coder --reasoning-parser qwen3
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'
      gib: 141
      result: passes
    - model: Qwen/Qwen3.5-397B-A17B-FP8
      flags: >-
        --tensor-parallel-size 8 --reasoning-parser qwen3
        --hf-overrides '{"text_config": {"rope_parameters": {"mrope_interleaved": true, "mrope_section": [11, 11, 10], "rope_type": "yarn", "rope_theta": 10000000, "partial_rotary_factor": 0.25, "factor": 4.0, "original_max_position_embeddings": 262144}}}'
        --max-model-len 1010000
      gib: 141
      result: passes
  models/Qwen/Qwen3.6-27B.yaml:
    - model: Qwen/Qwen3.6-27B
      flags: --tensor-parallel-size 2 --max-model-len 262144 --reasoning-parser qwen3
      gib: 80
      result: passes
    - model: Qwen/Qwen3.6-27B-FP8
      flags: >-
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}' --reasoning-parser qwen3
      gib: 80
      result: passes
    - model: Qwen/Qwen3.6-27B-FP8
      flags: >-
        --tensor-parallel-size 2 --reasoning-parser qwen3
        --hf-overrides '{"text_config": {"rope_parameters": {"mrope_interleaved": true, "mrope_section": [11, 11, 10], "rope_type": "yarn", "rope_theta": 10000000, "partial_rotary_factor": 0.25, "factor": 4.0, "original_max_position_embeddings": 262144}}}'
        --max-model-len 1010000
      gib: 141
      result: passes
    - model: nvidia/Qwen3.6-27B-NVFP4
      flags: --max-model-len 262144 --reasoning-parser qwen3
      gib: 180
      result: passes
  models/Qwen/Qwen3.6-35B-A3B.yaml:
    - model: Qwen/Qwen3.6-35B-A3B
      flags: --trust-remote-code --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
      gib: 141
      result: passes
    - model: Qwen/Qwen3.6-35B-A3B-FP8
      flags: >-
        --trust-remote-code --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
        --speculative-config '{"method":"mtp","num_speculative_tokens":3,"moe_backend":"triton"}'
      gib: 80
      result: passes
    - model: nvidia/Qwen3.6-35B-A3B-NVFP4
      flags: >-
        --trust-remote-code --quantization modelopt_fp4 --kv-cache-dtype fp8 --block-size 128 --moe-backend marlin
        --attention-backend flashinfer --attention-config '{"use_trtllm_attention":true}'
        --gpu-memory-utilization 0.9 --max-num-seqs 8 --max-num-batched-tokens 8192 --async-scheduling
        --enable-chunked-prefill --enable-prefix-caching --skip-mm-profiling --load-format fastsafetensors
      gib: 96
      result: passes
  models/Qwen/Qwen3Guard-Gen-8B.yaml:
    - model: Qwen/Qwen3Guard-Gen-8B
      flags: --host 0.0.0.0 --max-model-len 32768
      gib: 80
      result: passes
  models/baidu/ERNIE-4.5-21B-A3B-PT.yaml:
    - model: baidu/ERNIE-4.5-21B-A3B-PT
      flags: >-
        --speculative-config '{"method": "ernie_mtp", "model": "baidu/ERNIE-4.5-21B-A3B-PT", "num_speculative_tokens": 1}'
      gib: 80
      result: passes
  models/deepseek-ai/DeepSeek-R1.yaml:
    - model: deepseek-ai/DeepSeek-R1
      flags: >-
        --trust-remote-code --tensor-parallel-size 8 --enable-expert-parallel --enable-auto-tool-choice
        --tool-call-parser deepseek_v3 --chat-template examples/tool_chat_template_deepseekr1.jinja
        --reasoning-parser deepseek_r1
      gib: 141
      result: passes
    - model: deepseek-ai/DeepSeek-R1-0528
      flags: --trust-remote-code --data-parallel-size 8 --enable-expert-parallel
      gib: 141
      result: passes
  models/deepseek-ai/DeepSeek-V3.yaml:
    - model: deepseek-ai/DeepSeek-V3
      flags: --trust-remote-code --tensor-parallel-size 8 --enable-expert-parallel
      gib: 141
      result: passes
    - model: deepseek-ai/DeepSeek-V3
      flags: --trust-remote-code --data-parallel-size 8 --enable-expert-parallel
      gib: 141
      result: passes
  models/deepseek-ai/DeepSeek-V3.1.yaml:
    - model: deepseek-ai/DeepSeek-V3.1
      flags: >-
        --trust-remote-code --enable-expert-parallel --tensor-parallel-size 8 --enable-auto-tool-choice
        --tool-call-parser deepseek_v31 --chat-template examples/tool_chat_template_deepseekv31.jinja
        --reasoning-parser deepseek_v3
      gib: 141
      result: passes
  models/deepseek-ai/DeepSeek-V3.2.yaml:
    - model: deepseek-ai/DeepSeek-V3.2
      flags: >-
        --tensor-parallel-size 8 --trust-remote-code --kernel-config.enable_flashinfer_autotune=False
        --tokenizer-mode deepseek_v32 --enable-auto-tool-choice --tool-call-parser deepseek_v32
        --reasoning-parser deepseek_v3
      gib: 141
      result: passes
    - model: deepseek-ai/DeepSeek-V3.2
      flags: >-
        --tensor-parallel-size 8 --trust-remote-code --kernel-config.enable_flashinfer_autotune=False
        --tokenizer-mode deepseek_v32 --enable-auto-tool-choice --tool-call-parser deepseek_v32
        --reasoning-parser deepseek_v3 --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'
      gib: 141
      result: passes
  models/deepseek-ai/DeepSeek-V3.2-Exp.yaml:
    - model: deepseek-ai/DeepSeek-V3.2-Exp
      flags: -dp 8 --enable-expert-parallel --max-num-seqs 256
      gib: 141
      result: passes
  models/meta-llama/Llama-3.1-8B-Instruct.yaml:
    - model: meta-llama/Llama-3.1-8B-Instruct
      gib: 80
      result: passes
    - model: meta-llama/Llama-3.1-8B-Instruct
      flags: >-
        --speculative-config '{"model":"RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3","method":"eagle3","num_speculative_tokens":3}'
      gib: 80
      result: passes
  models/meta-llama/Llama-3.3-70B-Instruct.yaml:
    - model: meta-llama/Llama-3.3-70B-Instruct
      flags: --tensor-parallel-size 2 --async-scheduling --no-enable-prefix-caching --max-num-batched-tokens 8192
      gib: 141
      result: passes
    - model: nvidia/Llama-3.3-70B-Instruct-FP8
      flags: --kv-cache-dtype fp8 --async-scheduling --no-enable-prefix-caching --max-num-batched-tokens 8192
      gib: 141
      result: passes
  models/moonshotai/Kimi-K2-Instruct.yaml:
    - model: moonshotai/Kimi-K2-Instruct
      flags: >-
        --trust-remote-code --tokenizer-mode auto --tensor-parallel-size 8 --pipeline-parallel-size 2
        --dtype bfloat16 --quantization fp8 --max-model-len 2048 --max-num-seqs 1 --max-num-batched-tokens 1024
        --enable-chunked-prefill --disable-log-requests --kv-cache-dtype fp8 -dcp 8
      gib: 80
      result: ["no context parallelism"]
    - model: moonshotai/Kimi-K2-Instruct
      flags: >-
        --port 8000 --served-model-name kimi-k2 --trust-remote-code --data-parallel-size 16
        --data-parallel-size-local 8 --data-parallel-address $MASTER_IP --data-parallel-rpc-port $PORT
        --enable-expert-parallel --max-num-batched-tokens 8192 --max-num-seqs 256 --gpu-memory-utilization 0.85
        --enable-auto-tool-choice --tool-call-parser kimi_k2
      gib: 141
      result: ["no command for each host"]
  models/moonshotai/Kimi-K2-Thinking.yaml:
    - model: moonshotai/Kimi-K2-Thinking
      flags: >-
        --tensor-parallel-size 8 --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2
        --trust-remote-code
      gib: 141
      result: passes
  models/nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16.yaml:
    - model: nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16
      flags: >-
        --trust-remote-code --async-scheduling --max-model-len 262144 --tensor-parallel-size 1
        --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --reasoning-parser-plugin nano_v3_reasoning_parser.py --reasoning-parser nano_v3
      gib: 80
      result: passes
  models/nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16.yaml:
    - model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
      flags: >-
        --max-num-seqs 8 --tensor-parallel-size 1 --max-model-len 262144 --trust-remote-code
        --enable-auto-tool-choice --tool-call-parser qwen3_coder
        --reasoning-parser-plugin nano_v3_reasoning_parser.py --reasoning-parser nano_v3
      gib: 80
      result: passes
    - model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
      flags: >-
        --trust-remote-code --async-scheduling --kv-cache-dtype auto --enable-auto-tool-choice
        --tool-call-parser qwen3_coder --reasoning-parser-plugin nano_v3_reasoning_parser.py
        --reasoning-parser nano_v3
      gib: 80
      result: passes
  models/nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16.yaml:
    - model: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
      flags: >-
        --kv-cache-dtype fp8 --tensor-parallel-size 4 --trust-remote-code --served-model-name nemotron
        --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser nemotron_v3
      gib: 80
      result: passes
    - model: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8
      flags: >-
        --kv-cache-dtype fp8 --tensor-parallel-size 4 --trust-remote-code --enable-auto-tool-choice
        --tool-call-parser qwen3_coder --reasoning-parser nemotron_v3
      gib: 80
      result: passes
  models/nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16.yaml:
    - model: nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16
      flags: >-
        --served-model-name nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B --trust-remote-code --tensor-parallel-size 8
        --kv-cache-dtype fp8 --max-num-seqs 16 --max-model-len 262144 --gpu-memory-utilization 0.90
        --max-num-batched-tokens 32768 --moe-backend flashinfer_trtllm --enable-flashinfer-autotune
        --async-scheduling --speculative_config.method mtp --speculative_config.num_speculative_tokens 5
        --mamba-backend triton --mamba-ssm-cache-dtype float32 --reasoning-parser nemotron_v3
        --enable-auto-tool-choice --tool-call-parser qwen3_coder
      gib: 180
      result: passes
  models/nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16.yaml:
    - model: nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16
      flags: >-
        --mamba-backend flashinfer --mamba-cache-mode align --enable-prefix-caching --max-num-batched-tokens 16384
        --reasoning-parser nemotron_v3 --enable-auto-tool-choice --tool-call-parser qwen3_xml
        --mamba-ssm-cache-dtype float16 --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds 5
        --moe-backend flashinfer_cutlass
      gib: 80
      result: passes
    - model: nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4
      flags: >-
        --mamba-backend flashinfer --mamba-cache-mode align --enable-prefix-caching --max-num-batched-tokens 16384
        --reasoning-parser nemotron_v3 --enable-auto-tool-choice --tool-call-parser qwen3_xml
        --mamba-ssm-cache-dtype float16 --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds 5
        --kv-cache-dtype fp8 --quantization modelopt_fp4 --moe-backend humming --linear-backend humming
        --mamba-ssu-algorithm horizontal --async-scheduling --max-num-seqs 256 --max-num-batched-tokens 32768
      gib: 80
      result: passes
  models/nvidia/NVIDIA-Nemotron-Nano-9B-v2.yaml:
    - model: nvidia/NVIDIA-Nemotron-Nano-9B-v2
      flags: >-
        --trust-remote-code --max-model-len 131072 --tensor-parallel-size 1 --enable-auto-tool-choice
        --tool-parser-plugin nemotron_toolcall_parser_no_streaming.py --tool-call-parser nemotron_json
      gib: 80
      result: ["no parser plug-ins", "nemotron_json"]
  models/zai-org/GLM-4.5.yaml:
    - model: zai-org/GLM-4.5
      flags: >-
        --trust-remote-code --tensor-parallel-size 8 --tool-call-parser glm45 --reasoning-parser glm45
        --enable-auto-tool-choice
      gib: 141
      result: passes
    - model: zai-org/GLM-4.5-FP8
      flags: >-
        --tensor-parallel-size 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1
        --tool-call-parser glm45 --reasoning-parser glm45 --enable-auto-tool-choice
      gib: 141
      result: passes
  models/zai-org/GLM-4.6.yaml:
    - model: zai-org/GLM-4.6-FP8
      flags: --tensor-parallel-size 8 --tool-call-parser glm45 --reasoning-parser glm45 --enable-auto-tool-choice
      gib: 141
      result: passes
  models/zai-org/GLM-4.7.yaml:
    - model: zai-org/GLM-4.7-FP8
      flags: >-
        --tensor-parallel-size 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1
        --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice
      gib: 141
      result: passes
  models/zai-org/GLM-5.yaml:
    - model: zai-org/GLM-5-FP8
      flags: >-
        --tensor-parallel-size 8 --speculative-config.method mtp --speculative-config.num_speculative_tokens 3
        --tool-call-parser glm47 --reasoning-parser glm47 --enable-auto-tool-choice
        --chat-template-content-format=string --served-model-name glm-5-fp8
      gib: 141
      result: passes
  models/zai-org/GLM-5.1.yaml:
    - model: zai-org/GLM-5.1-FP8
      flags: >-
        --tensor-parallel-size 8 --speculative-config.method mtp --speculative-config.num_speculative_tokens 3
        --tool-call-parser glm47 --reasoning-parser glm47 --enable-auto-tool-choice
        --chat-template-content-format=string --served-model-name glm-5.1-fp8
      gib: 141
      result: passes
  models/zai-org/GLM-5.2.yaml:
    - model: zai-org/GLM-5.2-FP8
      flags: >-
        --tensor-parallel-size 8 --tool-call-parser glm47 --reasoning-parser glm47 --enable-auto-tool-choice
        --served-model-name glm-5.2-fp8 --max-model-len 131072
      gib: 141
      result: passes
    - model: zai-org/GLM-5.2-FP8
      flags: >-
        --kv-cache-dtype fp8 --tensor-parallel-size 8 --speculative-config.method mtp
        --speculative-config.num_speculative_tokens 5 --tool-call-parser glm47 --reasoning-parser glm47
        --enable-auto-tool-choice --served-model-name glm-5.2-fp8
      gib: 141
      result: ["too little memory"]
    - model: zai-org/GLM-5.2-FP8
      flags: >-
        --tensor-parallel-size 8 --tool-call-parser glm47 --reasoning-parser glm47 --enable-auto-tool-choice
        --max-model-len 200000 --max-num-seqs 16 --max-num-batched-tokens 32768
        --speculative-config '{"model": "RedHatAI/GLM-5.2-speculator.dspark","num_speculative_tokens": 7,"method": "dspark"}'
        --served-model-name glm-5.2-fp8
      gib: 141
      result: passes
    - model: nvidia/GLM-5.2-NVFP4
      flags: >-
        --kv-cache-dtype fp8_e4m3 --tensor-parallel-size 8 --tool-call-parser glm47 --reasoning-parser glm47
        --enable-auto-tool-choice
      gib: 180
      result: passes
  models/zai-org/GLM-5.3.yaml:
    - model: zai-org/GLM-5.3
      flags: >-
        --kv-cache-dtype fp8 --tensor-parallel-size 8 --speculative-config.method mtp
        --speculative-config.num_speculative_tokens 5 --tool-call-parser glm47 --reasoning-parser glm45
        --enable-auto-tool-choice --served-model-name glm-5.3
      gib: 141
      result: ["too little memory"]
