"""Classify the images in tar shards whose samples have the members KEY.jpg and KEY.cls."""

import argparse
import io

import numpy as np
import torch
from PIL import Image
from torch import nn

import ringfeed


def random_view(jpeg, size, rng):
    """A random square of the photo, mirrored half the time, as [size, size, 3] bytes."""
    photo = Image.open(io.BytesIO(jpeg)).convert("RGB")
    side = int(min(photo.size) * rng.uniform(0.6, 1))
    left, top = (int(rng.integers(extent - side + 1)) for extent in photo.size)
    box = left, top, left + side, top + side
    pixels = np.asarray(photo.resize((size, size), Image.Resampling.BILINEAR, box))
    return pixels[:, ::-1] if rng.random() < 0.5 else pixels


def make_loader(paths, size=224, batch_size=256, **options):
    def decode(batch, rng):
        return {
            "image": np.stack([random_view(jpeg, size, rng) for jpeg in batch["jpg"].to_pylist()]),
            "label": [int(digits) for digits in batch["cls"].to_pylist()],
        }

    samples = ringfeed.read(paths, columns=["jpg", "cls"])
    return ringfeed.Loader(samples, batch_size, shuffle=True, transform=decode, **options)


def train(loader, device, epochs, classes):
    """Yields each epoch's mean loss."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 4, stride=4), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, stride=2), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        losses = []
        for batch in loader:
            images = batch["image"].permute(0, 3, 1, 2) / 255  # they travel as bytes
            loss = nn.functional.cross_entropy(model(images), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        yield torch.stack(losses).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", help="files, folders, globs or brace patterns")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--size", type=int, default=224, help="a crop's side, in pixels")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with make_loader(args.paths, args.size, args.batch_size, device=device) as loader:
        for epoch, loss in enumerate(train(loader, device, args.epochs, args.classes)):
            print(f"epoch {epoch}: loss {loss:.4f}")
        print(loader.stats())


if __name__ == "__main__":
    main()
