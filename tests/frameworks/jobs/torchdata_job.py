"""One rank of the scenarios in test_torchdata.py."""

import json

from common import KINDS, ids, make, run, workers_for
from torchdata.stateful_dataloader import StatefulDataLoader


def stateful(kind, state, **options):
    outer = StatefulDataLoader(make(**KINDS[kind], **options), batch_size=None)
    outer.load_state_dict(state)
    return outer


def save_and_resume(found):
    for kind in ("plain", "endless"):
        outer, epochs = stateful(kind, {}, num_workers=workers_for(kind)), []
        states = {"unstarted": (0, 0, outer.state_dict())}
        for epoch in range(3):
            epochs.append([])
            for batch in outer:
                epochs[-1] += ids([batch])
                if epoch == 1:
                    name = "middle" if len(epochs[-1]) == 2 else "last"
                    states[name] = 1, sum(map(len, epochs)), outer.state_dict()
            if epoch == 1:
                states["finished"] = 2, sum(map(len, epochs)), outer.state_dict()
        found[kind] = epochs
        for name, (epoch, step, state) in states.items():
            outer = stateful(kind, json.loads(json.dumps(state)))
            found[f"{kind} {name}"] = step, [b for _ in range(epoch, 3) for b in ids(outer)]


if __name__ == "__main__":
    run(save_and_resume)
