"""The files and names that the manual's examples take for granted."""

import gzip
import io
import json
import os
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import ringfeed
import ringfeed_readers
from helpers import recordios, tfrecords
from helpers.chats import talk
from helpers.recordings import movie, signal, sound
from helpers.sagemaker_agent import Agent
from helpers.vocabularies import write_tokenizer

ROWS = range(8)


def write_files(root):
    """Returns the stand-in for SageMaker's folders."""
    agent = Agent(root / "sagemaker")
    agent.declare("train0", "File")
    for name, data in _files().items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    write_tokenizer(root / "tokenizer.json", ["document"])
    agent.declare("train", "File")
    return agent


def names():
    """What a page may use without defining it."""

    def train_step(batch):
        torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()

    model = torch.nn.Linear(2, 1)
    x = pa.array([[i, 1] for i in ROWS], pa.list_(pa.float32(), 2))
    y = pa.array([[2 * i] for i in ROWS], pa.list_(pa.float32(), 1))
    clicks = ringfeed.read("clicks/*.parquet")
    books = ringfeed.read("corpus/*.txt").tokenize("text", "tokenizer.json")
    modules = {"np": np, "pa": pa, "Image": Image}
    modules |= {m.__name__: m for m in (io, json, os, torch, ringfeed, ringfeed_readers)}
    return modules | {
        "clicks": clicks,
        "dataset": torch.utils.data.TensorDataset(torch.arange(8)),
        "records": ringfeed.read(pa.table({"x": x, "y": y})),
        "books": books,
        "path": "train/0.tfrecord",
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "train_step": train_step,
    }


def _files():
    lists = [[1, 2, 3][: 1 + i % 3] for i in ROWS]
    clicks = {"label": [i % 2 for i in ROWS], "I1": [None, *ROWS[1:]], "I2": list(ROWS)}
    clicks |= {"tags": lists, "title_ids": lists, "tokens": lists}
    jpeg = _written(lambda out: Image.new("RGB", (8, 8)).save(out, "JPEG"))
    mask = _written(lambda out: Image.new("P", (8, 8)).save(out, "PNG"))
    texts = _jsonl({"text": f"document {i}", "score": i / 7} for i in ROWS)
    example = {"label": 1, "image": jpeg, "box": [0.0, 0.0, 1.0, 1.0], "tags": [1, 2]}
    examples = tfrecords.record(tfrecords.example(example)) * len(ROWS)
    sparse = {"values": recordios.tensor([0.5, 2.0], keys=[1, 7], shape=[10])}
    ratings = recordios.aws(recordios.record(sparse, {"values": recordios.tensor([1.0])}))
    return {
        "clicks/0.parquet": _parquet(clicks),
        "clicks/0.csv": "label,I1\n0,3\n1,\n",
        "events/year=2024/city=S%C3%A3o%20Paulo/part-0.parquet": _parquet({"clicks": [3]}),
        "sales.csv": _sales(),
        "train.tsv": "1\tgood\n0\tbad\n",
        "umsatz.csv": "Bericht\nMärz\nOrt;Betrag\nKöln;1,5\n".encode("cp1252"),
        "trips.csv.gz": gzip.compress(b"day,fare\n2024-03-01,9.5\n"),
        "photos.csv": "path,label\nphoto.jpg,1\n",
        "photo.jpg": jpeg,
        **{f"pets/{name}/{i}.jpg": jpeg for name in ("cat", "dog") for i in range(4)},
        **{f"voc/JPEGImages/{i}.jpg": jpeg for i in range(3)},
        **{f"voc/SegmentationClass/{i}.png": mask for i in range(2)},
        **{f"captioned/{i}.jpg": jpeg for i in range(2)},
        **{f"captioned/{i}.txt": "a document" for i in range(2)},
        **{f"speech/{i}.wav": sound(signal(0.5 + i / 8, 8000), 8000) for i in range(2)},
        "speech/metadata.csv": "file_name,transcription\n0.wav,to be\n1.wav,or not\n",
        **{f"videos/{name}/0.mp4": movie(range(4)) for name in ("run", "sit")},
        "digits.u8": bytes(range(256)) * 49,
        "corpus/0.txt": "to be\nor not\n",
        "train.txt": "header\nrow\n",
        "legacy.dat": "café\n".encode("cp1252"),
        "records.bin": b"\xff\0\xfe\0",
        "corpus/0.jsonl.zst": pa.compress(texts, "zstd", asbytes=True),
        "web/0.jsonl.zst": pa.compress(texts, "zstd", asbytes=True),
        "tokens.jsonl": _jsonl({"ids": ids} for ids in lists),
        "chats.parquet": _parquet({"input_ids": lists, "labels": lists}),
        "chats.jsonl": _jsonl({"messages": talk("Hello", "yes")} for _ in ROWS),
        "pairs.jsonl": _jsonl([{"chosen": talk("Hello", "yes"), "rejected": talk("Hello", "no")}]),
        "train.bin": np.arange(9000, dtype=np.uint16).tobytes(),
        "reviews.jsonl": _jsonl({"ids": ids, "stars": 5} for ids in lists),
        "images.arrow": _written(_arrow, pa.table({"image": [jpeg], "label": [1]})),
        "images-0.npy": _written(np.save, np.zeros((4, 2, 2), np.uint8)),
        "train.rec": recordios.dmlc(recordios.mxnet(1, 0, jpeg)),
        "train/0.pbr": ratings,
        "ratings.pbr": ratings,
        "train/0.tfrecord": examples,
        "sagemaker/data/train/0": examples,
        "sagemaker/data/train0/0": examples,
        **{f"train-{n:03}.tar": _written(_tar, n, jpeg) for n in range(128)},
    }


def _sales():
    """Three shops sell for 70 days, and a fourth opens in March. Some prices are missing."""
    rng, lines = np.random.default_rng(0), ["day,shop,price,units,sold_out"]
    for day in np.arange("2024-01-01", "2024-03-11", dtype="datetime64[D]"):
        for shop in ["Oslo", "Lima", "Pune", "Kiel"][: 3 + (str(day) >= "2024-03")]:
            price, units = f"{rng.uniform(1, 9):.2f}" * (rng.random() > 0.1), rng.integers(100)
            lines.append(f"{day},{shop},{price},{units},{int(units >= 90)}")
    return "\n".join(lines)


def _written(write, *arguments):
    write(out := io.BytesIO(), *arguments)
    return out.getvalue()


def _jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _parquet(columns):
    return _written(lambda out: pq.write_table(pa.table(columns), out))


def _arrow(out, table):
    with pa.ipc.new_file(out, table.schema) as writer:
        writer.write_table(table)


def _tar(out, number, jpeg):
    with tarfile.open(fileobj=out, mode="w") as tar:
        for suffix, data in {"cls": b"3", "jpg": jpeg}.items():
            member = tarfile.TarInfo(f"{number}.{suffix}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
