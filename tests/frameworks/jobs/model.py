"""A model as Hugging Face's libraries call it, which notes the rows that it is trained on."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = []

    def forward(self, id, x, labels=None):
        if self.training:
            self.seen.append(id.tolist())
        return {"loss": self.layer(x.float()[:, None]).mean(), "logits": id}
