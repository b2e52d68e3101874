"""A look inside any model: its parameters from the configuration alone, and its attention on a text."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from tuneline.data.encoding.passages import encode_texts
from tuneline.errors import UserError
from tuneline.models.describe import Head, context_length, head_of, load_config, load_tokenizer
from tuneline.models.load import head_modules, skeleton
from tuneline.models.locate import ModelRef, locate_model
from tuneline.models.merge import load_merged
lazy from tuneline.inference.pictures import draw

_MOST_TOKENS = 512


def inspect(
    model: str | Path,
    text: str | None = None,
    length: int | None = None,
    pictures: str | Path | None = None,
    bare: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Parameter counts, and the size of one layer's attention scores at `length` tokens. An adapter counts as merged.

    With a `text`, also its tokens and each layer's attention; `pictures` is a folder to draw them in.
    `bare` leaves the head off.
    """
    if length is not None and length < 1:
        raise UserError("--length must be at least 1")
    model_ref = locate_model(model, trust_remote_code=trust_remote_code)
    config, head = load_config(model_ref), "bare" if bare else head_of(model_ref)
    shapes = skeleton(config, head, trust_remote_code=trust_remote_code)
    heads = getattr(config.get_text_config(), "num_attention_heads", 0)
    length = length or min(context_length(config) or _MOST_TOKENS, 4096)
    found = {"class": type(shapes).__name__, **_counts(shapes)}
    found["attention_scores"] = {"length": length, "heads": heads, "fp32_bytes_a_layer": 4 * heads * length**2}
    if text is None and pictures is None:
        return found
    return found | _look(model_ref, head, text, pictures)


def _counts(model: Any) -> dict[str, Any]:
    """A tied matrix counts once, among the embeddings."""
    parts: Counter[str] = Counter()
    in_blocks: Counter[str] = Counter()
    blocks, tops = set(), head_modules(model)
    for name, weight in model.named_parameters():
        top = next((part for part in name.split(".")[:2] if part in tops), None)
        if top:
            part = "pooler" if top == "pooler" else "head"
        elif block := re.match(r".*?\.\d+\.", name):
            part, owner = "blocks", type(model.get_submodule(name.rpartition(".")[0])).__name__
            blocks.add(block[0])
            attends = re.search("att(n|ention)", name, re.I)
            in_blocks["norms" if "Norm" in owner else "attention" if attends else "feed_forward"] += weight.numel()
        elif re.search("embed|wte|wpe|shared|position", name):
            part = "embeddings"
        else:
            part = "final_norm" if re.search("norm|ln_f", name) else "other"
        parts[part] += weight.numel()
    return {"parameters": parts.total(), "parts": dict(parts), "blocks": len(blocks), "in_blocks": dict(in_blocks)}


def _look(model_ref: ModelRef, head: Head, text: str | None, pictures: str | Path | None) -> dict[str, Any]:
    if not text or text.isspace():
        raise UserError("attention needs a text to look at")
    tokenizer = load_tokenizer(model_ref)
    model = load_merged(model_ref, head, torch.float32 if model_ref.metadata or head != "causal" else "auto").eval()
    stack = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    model.set_attn_implementation("eager")  # the only path that keeps its weights
    max_length = min(context_length(model.config) or _MOST_TOKENS, _MOST_TOKENS)
    (encoded,) = encode_texts([{"text": text}], tokenizer, max_length)
    ids = encoded.examples[0].input_ids.tolist()
    with torch.no_grad():
        output = stack(input_ids=torch.tensor([ids]), output_attentions=True)
    weights = [layer[0].float() for layer in output.attentions or ()]
    tokens = tokenizer.convert_ids_to_tokens(ids)
    layers = [
        {"entropy": torch.special.entr(layer).sum(-1).mean().item(), "first_token_share": layer[..., 0].mean().item()}
        for layer in weights  # [heads, queries, keys]; means over heads and queries, entropy in nats
    ]
    found = {"tokens": tokens, "truncated": encoded.truncated, "layers": layers}
    if pictures is None:
        return found
    return found | {"pictures": [str(path) for path in draw(Path(pictures), tokens, weights, stack)]}
