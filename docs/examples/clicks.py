"""Predict clicks from the columns `label`, `age`, `price`, `site` and `tags` (a list of ids)."""

import argparse

import torch
from torch import nn

import ringfeed

BUCKETS = 1 << 16


def make_loader(paths, batch_size=4096, **options):
    tensors = {
        "label": "label",
        "dense": ringfeed.Stack(["age", "price"], fill=0, dtype="float32"),
        "site": "site",
        "has_site": "site:2",
        "tags": "tags:0",
        "tag_offsets": "tags:1",
        "has_tags": "tags:2",
    }
    clicks = ringfeed.read(paths, columns=["label", "age", "price", "site", "tags"])
    return ringfeed.Loader(clicks, batch_size, shuffle=True, tensors=tensors, **options)


class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.dense = nn.Linear(2, width)
        self.sites = nn.Embedding(BUCKETS + 1, width)  # the last row stands for a null
        self.tags = nn.EmbeddingBag(BUCKETS, width, include_last_offset=True)
        self.top = nn.Sequential(nn.Linear(3 * width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch):
        features = [
            self.dense(batch["dense"].asinh()),
            self.sites(torch.where(batch["has_site"], batch["site"] % BUCKETS, BUCKETS)),
            self.tags(batch["tags"] % BUCKETS, batch["tag_offsets"]),
        ]
        return self.top(torch.cat(features, dim=1)).squeeze(1)


def train(loader, device, epochs):
    """Yields each epoch's mean loss."""
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(epochs):
        losses = []
        for batch in loader:
            label = batch["label"].float()
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), label)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        yield torch.stack(losses).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", help="files, folders or globs")
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with make_loader(args.paths, args.batch_size, device=device) as loader:
        for epoch, loss in enumerate(train(loader, device, args.epochs)):
            print(f"epoch {epoch}: loss {loss:.4f}")
        print(loader.stats())


if __name__ == "__main__":
    main()
