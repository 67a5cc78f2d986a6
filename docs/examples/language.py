"""Pre-train a small language model on the `text` column of two sources, mixed 3 to 1 by tokens."""

import argparse

import torch
from tokenizers import Tokenizer
from torch import nn

import ringfeed


def make_loader(web, books, tokenizer_file, eos, length=1024, batch_size=8, steps=100, **options):
    sources = [ringfeed.read(paths, columns=["text"]) for paths in (web, books)]
    documents = [source.tokenize("text", tokenizer_file) for source in sources]
    packed = [d.pack("input_ids", length, eos=eos) for d in documents]
    mixed = ringfeed.mix(packed, weights=[3, 1])
    return ringfeed.Loader(
        mixed, batch_size, shuffle=True, steps_per_epoch=steps, tensors=True, **options
    )


class Model(nn.Module):
    def __init__(self, vocabulary, length, width=64):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, ids, positions):
        document = (positions == 0).cumsum(1)  # a token sees only its own document's past
        visible = (document[:, :, None] == document[:, None, :]).tril()
        x = self.tokens(ids) + self.positions(positions)
        seen = nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), visible)
        return self.head(x + seen)


def train(loader, device, epochs, vocabulary, length):
    """Yields each epoch's mean loss."""
    model = Model(vocabulary, length).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        losses = []
        for batch in loader:
            ids, positions = batch["input_ids"].long(), batch["position_ids"]
            # Position 0 is a document's first token or padding, and neither is predicted.
            targets = ids.masked_fill(positions == 0, -100)[:, 1:]
            logits = model(ids, positions)[:, :-1]
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        yield torch.stack(losses).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("web", help="a file, folder or quoted glob, such as 'web/*.jsonl.zst'")
    parser.add_argument("books", help="the second source")
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("--eos", default="<|endoftext|>", help="the token that ends a document")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100, help="batches in an epoch")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(args.tokenizer)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.x looks tokens up only after this
        tokenizer = tokenizer.compile()
    eos, vocabulary = tokenizer.token_to_id(args.eos), tokenizer.get_vocab_size()
    if eos is None:
        parser.error(f"{args.tokenizer} has no token {args.eos}. Name its own with --eos.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = args.length, args.batch_size, args.steps
    with make_loader(args.web, args.books, args.tokenizer, eos, *sizes, device=device) as loader:
        for epoch, loss in enumerate(train(loader, device, args.epochs, vocabulary, args.length)):
            print(f"epoch {epoch}: loss {loss:.4f}")
        print(loader.stats())


if __name__ == "__main__":
    main()
