"""Scores sentences with a language model on rented GPUs. Run it with `python perplexity.py`."""

import functools
from typing import Any

import gpumart

MODEL = "distilbert/distilgpt2"
SENTENCES = ["The cat sat on the mat.", "Mat the on sat cat the."]


@functools.cache
def load() -> tuple[Any, Any]:
    """Runs once on each lease."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    return AutoTokenizer.from_pretrained(MODEL), model


@gpumart.function(vram="5GB", pip=["torch", "transformers"], budget=2)
def perplexity(sentence: str) -> Any:
    """Returns a tensor, so this machine needs PyTorch too. With `.item()` it would not."""
    tokenizer, model = load()
    tokens = tokenizer(sentence, return_tensors="pt").input_ids.to(model.device)
    return model(tokens, labels=tokens).loss.exp()


for sentence, score in zip(SENTENCES, perplexity.map(SENTENCES), strict=True):
    print(f"{score.item():.0f} {sentence}")
