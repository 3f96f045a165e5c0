"""Tiny checkpoints in the published layout."""

from functools import cache
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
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


def _build(family, **settings):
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
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**defaults, **settings}))


def _save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def save_random(folder, family="llama", noise=0.0, max_shard_size="1GB", **settings):
    model = _build(family, **settings)
    values, jitter = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for name, weight in [*model.named_parameters(), *biases]:
        drawn = torch.randn(weight.shape, generator=values) + noise * torch.randn(weight.shape, generator=jitter)
        if "norm" in name:
            weight.copy_(1 + 0.2 * drawn)
        else:
            weight.copy_(drawn * (3 if "lm_head" in name else 1) / weight.shape[-1] ** 0.5)
    return _save(model, folder, max_shard_size=max_shard_size)


@torch.no_grad()
def save_scripted(folder, scripts=SCRIPTS):
    """A real Llama that is a table from each token to the next. Without scripts, it always says `?`."""
    model = _build("llama", hidden_size=336, num_hidden_layers=1, max_position_embeddings=65536)
    following = torch.full((VOCAB_SIZE,), EOS if scripts else encode("?")[0])
    for script in [*scripts, ENDLESS * 2] if scripts else []:
        for token, successor in pairwise(encode(script)):
            following[token] = successor
    layer = model.model.layers[0]
    layer.self_attn.o_proj.weight.zero_()
    layer.mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(VOCAB_SIZE, 336))
    model.model.embed_tokens.weight[encode(POISON)] = torch.nan
    model.lm_head.weight.zero_()
    model.lm_head.weight[following, torch.arange(VOCAB_SIZE)] = 2.0
    return _save(model, folder)
