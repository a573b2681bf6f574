"""Fine-tunes the last block of a GPT-2 model on corpus.txt, and saves the result in model/.

MODEL is a name on Hugging Face or a folder, and STEPS is how long to train. A job that was
interrupted goes on from checkpoint/, which gpumart carries to the next host.
"""

import os
from pathlib import Path

import torch
from torch.nn import Module
from torch.nn.functional import cross_entropy
from torch.optim import AdamW
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

CORPUS = Path(__file__).with_name("corpus.txt")
CHECKPOINT = Path("checkpoint/state.pt")
CHECKPOINT_STEPS = 10
BATCH_SIZE = 2
WINDOW_TOKENS = 48
LEARNING_RATE = 5e-4


def save_checkpoint(step: int, block: Module, optimizer: AdamW) -> None:
    state = {
        "step": step,
        "block": block.state_dict(),
        "optimizer": optimizer.state_dict(),
    }
    # gpumart may fetch the folder at any moment, so a file enters it only when it is whole.
    partial = Path("checkpoint.partial")
    torch.save(state, partial)
    CHECKPOINT.parent.mkdir(exist_ok=True)
    partial.replace(CHECKPOINT)


def resume(block: Module, optimizer: AdamW) -> int:
    """Returns the number of steps that are done already."""
    if not CHECKPOINT.exists():
        return 0
    state = torch.load(CHECKPOINT, map_location="cpu", weights_only=True)
    block.load_state_dict(state["block"])
    optimizer.load_state_dict(state["optimizer"])
    print(f"resuming after step {state['step']}", flush=True)
    return int(state["step"])


def main() -> None:
    name, steps = os.environ["MODEL"], int(os.environ["STEPS"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"training {name} on {device}", flush=True)

    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode(CORPUS.read_text(encoding="utf-8"))
    windows = torch.tensor(tokens, device=device).unfold(0, WINDOW_TOKENS, 1)

    model = AutoModelForCausalLM.from_pretrained(name).to(device).train()
    # With the rest frozen, distilgpt2's checkpoint is 85 MB instead of 1 GB.
    model.requires_grad_(False)
    block = model.transformer.h[-1].requires_grad_(True)
    optimizer = AdamW(block.parameters(), lr=LEARNING_RATE)

    for step in range(resume(block, optimizer) + 1, steps + 1):
        # A resumed job then draws the batches that an uninterrupted one would.
        torch.manual_seed(step)
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,))]
        logits = model(batch[:, :-1]).logits
        loss = cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % CHECKPOINT_STEPS == 0:
            save_checkpoint(step, block, optimizer)
        print(f"step {step} loss {loss.item():.3f}", flush=True)

    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    print("saved model/", flush=True)


if __name__ == "__main__":
    main()
