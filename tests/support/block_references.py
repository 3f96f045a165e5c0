"""A block drafter's logits by the dflash package and by speculators, from the whole text and with no cache.

Each reference takes the committed tokens, the drafts that were drawn, and the block's rows. It gives one row of logits
for each draft and one more, up to a constant in each row.
"""

import json
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from tests.support.block_heads import build_speculators
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.head_references import import_reference, load_target


def _hidden_states(target, tokens):
    """By the layer that they enter."""
    return target.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states


def _scattered(scores, token_ids):
    return torch.full((len(scores), VOCAB_SIZE), -torch.inf).scatter_(1, token_ids.expand_as(scores), scores)


def zlab_reference(target_folder, folder, mask_embedding=None):
    package, target = import_reference("dflash.model"), load_target(target_folder)
    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    head = getattr(package, name).from_pretrained(folder, dtype=torch.float32)
    scale = head.config.dflash_config.get("input_embedding_scale", 1)

    def logits_of(tokens, drafts, rows):
        context = package.extract_context_feature(_hidden_states(target, tokens[:-1]), head.target_layer_ids)
        embedded = target.model.embed_tokens(torch.tensor([[tokens[-1], *[head.mask_token_id] * (rows - 1)]]))
        if mask_embedding is not None:
            embedded[:, 1:] = mask_embedding
        positions = torch.arange(len(tokens) + rows - 1)[None]
        states = head(positions, noise_embedding=embedded * scale, target_hidden=context)[0, 1 : len(drafts) + 2]
        if name == "DFlashDraftModel":
            return head.compute_logits(states, target.lm_head)
        # Each draft as a block of its own, so that it follows the given token.
        _, candidates, probs = head.propose(states[:, None], torch.tensor(tokens[-1:] + drafts), target.lm_head, 1.0)
        return _scattered(probs[:, 0].log(), candidates[:, 0])

    return logits_of


def speculators_reference(target_folder, folder, weights_folder=None, confidences=None):
    """The weights may be a copy in DeepSpec's layout. Each block's confidences are appended to `confidences`."""
    settings, target = json.loads(Path(folder, "config.json").read_text()), load_target(target_folder)
    kind, tensors = settings["speculators_model_type"], load_file(f"{weights_folder or folder}/model.safetensors")
    own = {key: each for key, each in settings.items() if each is not None and "_config" not in key}
    head = build_speculators(kind, settings["transformer_layer_config"], **own).eval()
    borrowed = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
    report = head.load_state_dict(borrowed | tensors, strict=False)
    assert not report.unexpected_keys and all(name.startswith("verifier_") for name in report.missing_keys)
    ids, first = torch.arange(head.draft_vocab_size) + tensors.get("d2t", 0), int(not settings["sample_from_anchor"])

    def logits_of(tokens, drafts, rows):
        head.block_size, wanted = rows, slice(first, first + len(drafts) + 1)
        text = tokens + drafts + [0] * (rows + 1)
        states, is_anchor = _hidden_states(target, text), torch.arange(len(text))[None] == len(tokens) - 1
        joined = torch.cat([states[layer] for layer in head.target_layer_ids], -1)
        inputs = (joined, torch.tensor([text]), is_anchor, states[-1], torch.zeros(1, len(text), dtype=torch.long))
        if kind == "dspark":
            core = import_reference("speculators.models.dspark.core")
            with mock.patch.object(core, "compute_metrics", return_value=(None, None)) as metrics:
                head(*inputs, max_anchors=1)
            logits, _, confidence = metrics.call_args.args[:3]
            if confidences is not None:
                confidences.append(confidence[0, wanted])
            return _scattered(logits[0, wanted], ids)
        hidden, logits, *_ = head._backbone_forward(*inputs, max_anchors=1)
        if kind == "dflash":
            return _scattered(logits[0, wanted], ids)
        selector, previous = head.candidate_selector, torch.tensor([tokens[-1:] + drafts])
        candidates = logits[:, wanted].topk(selector.top_k).indices
        scores = selector.score_candidates(logits[:, wanted], hidden[:, wanted], previous, candidates)
        return _scattered(scores[0], candidates[0])

    def eagerly(*args):
        # Beside a GPU, speculators compiles its forward pass.
        with torch.compiler.set_stance("force_eager"):
            return logits_of(*args)

    return eagerly
