"""Tiny checkpoints in the published layout."""

import copy
import re
from functools import cache, partial
from itertools import pairwise

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

COUNTING = "one two three four five six seven eight nine ten eleven twelve"
EOS = 0
VOCAB_SIZE = 331
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)
# The scripted model follows each of these from any of its tokens, and then ends.
SCRIPTS = [">" + COUNTING, "#a한🙂é"]
# After this token the scripted model never ends; after POISON its logits are NaN.
ENDLESS, POISON = "~", "!"
SCRIPTED_WIDTH = 336
GROUPED = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
GROUPED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
LATENT = {"num_key_value_heads": 6, "q_lora_rank": 20, "kv_lora_rank": 24, "qk_nope_head_dim": 12, "v_head_dim": 10}
LATENT |= {"qk_rope_head_dim": 16, **GROUPED}


@cache
def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([COUNTING], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=CHAT_TEMPLATE)


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False)


def build(family, **settings):
    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 128,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    return as_in_vllm(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**defaults, **settings})))


def as_in_vllm(model):
    """transformers fixes the latent norms' epsilon and a delta net's output gate, and 5.17 also gpt-oss's limit."""
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = model.config.rms_norm_eps
        elif name.endswith("experts") and hasattr(module, "limit"):
            module.limit = model.config.swiglu_limit
        elif name.endswith("linear_attn.norm") and getattr(model.config, "output_gate_type", None) == "sigmoid":
            module.forward = partial(_gated_by_sigmoid, module.forward)
    return model


def _gated_by_sigmoid(forward, x, gate):
    # The SiLU of 64 is 64.
    return forward(x, torch.full_like(gate, 64)) / 64 * gate.sigmoid()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return str(folder)


def random_values(shapes, noise=0.0, seed=0):
    values, jitter = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(1)
    for name, shape in shapes.items():
        drawn = torch.randn(shape, generator=values) + noise * torch.randn(shape, generator=jitter)
        # A slow decay, so that a recurrent state remembers a wrong token.
        drawn -= 5 * name.endswith("A_log")
        yield name, 1 + 0.2 * drawn if "norm" in name else drawn * (3 if "lm_head" in name else 1) / shape[-1] ** 0.5


@torch.no_grad()
def fill_random(model, noise=0.0, seed=0):
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    weights = dict([*model.named_parameters(), *biases])
    for name, values in random_values({name: each.shape for name, each in weights.items()}, noise, seed):
        weights[name].copy_(values)
    for module in model.modules():
        if re.fullmatch(r"(Qwen3(Next|_5|_5Moe)|Gemma3)RMSNorm", type(module).__name__):
            module.weight -= 1
    return model


def save_random(folder, family="llama", noise=0.0, max_shard_size="1GB", **settings):
    return save(fill_random(build(family, **settings), noise), folder, max_shard_size=max_shard_size)


def save_reciting(folder, scripts, template, special=()):
    """As `save_scripted`, for scripts given as lists of texts. Each text becomes a token, and may stand only once."""
    own = copy.deepcopy(tokenizer())
    own.add_tokens([AddedToken(text, special=text in special, normalized=False) for each in scripts for text in each])
    own.chat_template, following = template, torch.full((len(own),), EOS)
    for script in [*map(own.convert_tokens_to_ids, scripts), encode(">" + COUNTING), encode(ENDLESS * 2)]:
        following[script[:-1]] = torch.tensor(script[1:])
    save(_table_model(following, 6 * (len(own) // 6 + 1)), folder)
    own.save_pretrained(folder)
    return str(folder)


def successors(scripts):
    following = torch.full((VOCAB_SIZE,), EOS if scripts else encode("?")[0])
    for script in [*scripts, ENDLESS * 2] if scripts else []:
        for token, successor in pairwise(encode(script)):
            following[token] = successor
    return following


def save_scripted(folder, scripts=SCRIPTS, family="llama", **settings):
    """A real model that is a table from each token to the next. Without scripts, it always says `?`."""
    return save(_table_model(successors(scripts), SCRIPTED_WIDTH, family, **settings), folder)


@torch.no_grad()
def _table_model(following, width, family="llama", **settings):
    sizes = {"vocab_size": len(following), "hidden_size": width, "max_position_embeddings": 65536}
    model = build(family, **{"num_hidden_layers": 1, **sizes, **settings})
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(len(following), width))
    model.model.embed_tokens.weight[encode(POISON)] = torch.nan
    model.lm_head.weight.zero_()
    model.lm_head.weight[following, torch.arange(len(following))] = 2.0
    return model
