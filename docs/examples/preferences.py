"""Tune a causal language model by DPO, on whole chats in the columns `chosen` and `rejected`."""

import argparse
import copy

import torch
import transformers
from torch.nn import functional

import ringfeed


def make_loader(paths, tokenizer, batch_size=8, **options):
    pairs, tensors = ringfeed.read(paths), {}
    for side in ("chosen", "rejected"):
        pairs = pairs.tokenize_chat(side, tokenizer, train_on="last", prefix=f"{side}_")
        tensors[f"{side}_input_ids"] = ringfeed.Pad(f"{side}_input_ids", fill=0)
        tensors[f"{side}_labels"] = ringfeed.Pad(f"{side}_labels", fill=-100)
    return ringfeed.Loader(pairs, batch_size, shuffle=True, tensors=tensors, **options)


def preference(model, batch):
    """How much higher each chosen reply's log-probability is than the rejected one's."""
    losses = []
    for side in ("chosen", "rejected"):  # padding comes last, so a causal model needs no mask
        logits = model(batch[f"{side}_input_ids"], use_cache=False).logits[:, :-1]
        labels = batch[f"{side}_labels"][:, 1:]
        losses.append(functional.cross_entropy(logits.mT, labels, reduction="none").sum(1))
    chosen, rejected = losses
    return rejected - chosen


def train(model, loader, epochs, learning_rate, beta=0.1):
    """Yields each epoch's mean loss."""
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    for _ in range(epochs):
        losses = []
        for batch in loader:
            margin = preference(model, batch) - preference(reference, batch)
            loss = -functional.logsigmoid(beta * margin).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        yield torch.stack(losses).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="a file, folder or quoted glob, such as 'pairs/*.jsonl'")
    parser.add_argument("model", help="a folder or a name on the Hub, with a chat template")
    parser.add_argument("--out", default="out", help="the folder for the tuned model")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with make_loader(args.pairs, tokenizer, args.batch_size, device=device) as loader:
        losses = train(model.to(device), loader, args.epochs, args.learning_rate)
        for epoch, loss in enumerate(losses):
            print(f"epoch {epoch}: loss {loss:.4f}")
        print(loader.stats())
    model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
