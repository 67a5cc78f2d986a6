"""tf.data, which batches the raw records and then parses each batch at once."""

from typing import Any

import tensorflow as tf

from ..workloads import Workload
from ..workloads.common import DENSE, MOST_TAGS, SPARSE, WORKERS, Epoch

_TYPES = {"label": tf.int64} | dict.fromkeys(DENSE, tf.float32) | dict.fromkeys(SPARSE, tf.int64)


def build(workload: Workload, files: list[str]) -> Epoch:
    open_shard, parse = _FORMATS.get(workload.name) or _FORMATS[workload.format]

    def raw_batches(path: Any) -> Any:
        records = open_shard(path)
        return (records.shuffle(2**15) if workload.shuffled else records).batch(workload.batch_size)

    pipeline = tf.data.Dataset.from_tensor_slices(files).interleave(
        raw_batches, cycle_length=WORKERS, num_parallel_calls=tf.data.AUTOTUNE
    )
    if parse:
        pipeline = pipeline.map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    pipeline = pipeline.prefetch(tf.data.AUTOTUNE)
    return lambda: pipeline


def _parse_csv(lines: Any) -> dict[str, Any]:
    required = [tf.constant([], dtype) for dtype in _TYPES.values()]
    return _stack(dict(zip(_TYPES, tf.io.decode_csv(lines, required), strict=True)))


def _parse_examples(records: Any) -> dict[str, Any]:
    scalars = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in _TYPES.items()}
    return _stack(tf.io.parse_example(records, scalars))


def _parse_messy_csv(lines: Any) -> dict[str, Any]:
    defaults = {"label": tf.constant([], tf.int64)} | dict.fromkeys(DENSE, float("nan"))
    defaults |= dict.fromkeys([*SPARSE, "title"], "")
    return dict(zip(defaults, tf.io.decode_csv(lines, list(defaults.values())), strict=True))


def _parse_ragged_examples(records: Any) -> dict[str, Any]:
    fills = dict.fromkeys(DENSE, 0.0) | dict.fromkeys(SPARSE, -1)
    features = {name: tf.io.FixedLenFeature([], _TYPES[name], fills.get(name)) for name in _TYPES}
    columns = tf.io.parse_example(records, features | {"tags": tf.io.RaggedFeature(tf.int64)})
    return _stack(columns) | {"tags": columns["tags"].to_tensor(-1, shape=[None, MOST_TAGS])}


def _tfrecords(path: Any) -> Any:
    return tf.data.TFRecordDataset(path, buffer_size=2**20)


def _stack(columns: dict[str, Any]) -> dict[str, Any]:
    return {
        "label": columns["label"],
        "dense": tf.stack([columns[name] for name in DENSE], axis=1),
        "sparse": tf.stack([columns[name] for name in SPARSE], axis=1),
    }


# By workload, or else by format.
_FORMATS = {
    "lines": (lambda path: tf.data.TextLineDataset(path, buffer_size=2**20), None),
    "csv": (lambda path: tf.data.TextLineDataset(path).skip(1), _parse_csv),
    "tfrecord": (_tfrecords, _parse_examples),
    "messy_csv": (lambda path: tf.data.TextLineDataset(path).skip(1), _parse_messy_csv),
    "ragged_tfrecord": (_tfrecords, _parse_ragged_examples),
    "lines_gzip": (lambda path: tf.data.TextLineDataset(path, "GZIP", buffer_size=2**20), None),
}
