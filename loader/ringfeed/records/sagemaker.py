"""`read_channel`: the rows of a SageMaker input channel, in whichever mode the job has it."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.io.compression import codec_of
from ringfeed_readers.io.pipe import ChannelPipe
from ringfeed_readers.reader import MAX_RECORD_BYTES
from ringfeed_readers.scan import open_scan, scan_source, source_for

from ..runtime.ranks import Scope
from .plan import Plan
from .records import Records, control_columns, skips_errors


class _Channel(NamedTuple):
    piped: bool
    sharded: bool  # each host gets its own objects
    wrapped: bool  # each object comes as one RecordIO record


def read_channel(
    channel: str,
    format: str = "RecordIO",
    *,
    pipe_dir: str | os.PathLike[str] = "/opt/ml/input/data",
    config_dir: str | os.PathLike[str] = "/opt/ml/input/config",
    state_dir: str | os.PathLike[str] = "/opt/ml/pipe_state",
    columns: Sequence[str] | None = None,
    schema: pa.Schema | Mapping[str, Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_errors: int = 100,
    compression: str | None = "infer",
    file_creation_timeout: float = 120,
    max_record_bytes: int = MAX_RECORD_BYTES,
    **options: Any,
) -> Records:
    """Read a channel of `inputdataconfig.json` as `read` would, in Pipe, File or FastFile mode.

    In Pipe mode each pass reads the next FIFO, and waits up to `file_creation_timeout` seconds
    for it. `format` is any of `read`'s, or PipeModeDataset's "RecordIO", "TFRecord" or "TextLine".

    >>> config = '{"train": {"TrainingInputMode": "File"}}'
    >>> _ = (tmp_path / "inputdataconfig.json").write_text(config)
    >>> (tmp_path / "train").mkdir()
    >>> _ = (tmp_path / "train" / "words").write_text("to\\nbe\\n")
    >>> read_channel("train", "TextLine", pipe_dir=tmp_path, config_dir=tmp_path).count()
    2
    """
    config = _channel(channel, Path(config_dir, "inputdataconfig.json"))
    format, options = _format(channel, config, format, options)
    names, hidden = control_columns(columns)
    source = source_for((), names, schema, skips_errors(on_error), max_record_bytes)
    folder = Path(pipe_dir, channel).absolute()
    if config.piped:
        pipe = ChannelPipe(
            f"{folder}_<n>",
            None,
            codec_of("", compression),
            creation_timeout=file_creation_timeout,
            channel=channel,
            pipe_dir=str(folder.parent),
            state_dir=str(Path(state_dir).absolute()),
        )
        scan = scan_source(format, replace(source, files=(pipe,)), options)
    elif config.sharded and folder.is_dir() and not any(folder.iterdir()):
        scan = scan_source(format, source, options)  # there were fewer objects than hosts
    else:
        scan = open_scan(
            folder,
            format,
            columns=names,
            schema=schema,
            skip_errors=source.skip_errors,
            compression=compression,
            max_record_bytes=max_record_bytes,
            **options,
        )
    own: Scope = "rank" if config.piped else "host"  # only one rank can read a FIFO
    return Records(Plan.of(scan, hidden, max_errors, own if config.sharded else "world"))


def _channel(name: str, path: Path) -> _Channel:
    try:
        channels = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = f"can't be read: {error.strerror if isinstance(error, OSError) else error}"
        remedy = "Outside a SageMaker job, pass config_dir=."
        raise ReadError(str(path), cause, remedy=remedy) from error
    if not isinstance(channels, dict) or not isinstance(channels.get(name, {}), dict):
        raise ReadError(str(path), "doesn't map channels to settings", remedy="Check config_dir=.")
    if name not in channels:
        raise ValueError(f"Unknown channel {name!r}. Known: {', '.join(map(repr, channels))}.")

    def setting(key: str, *known: str) -> str:
        value = str(channels[name].get(key) or known[0])
        if value.lower() not in map(str.lower, known):
            cause = f"channel {name!r} has the {key} {value!r}"
            raise ReadError(str(path), cause, remedy=f"Use one of: {', '.join(known)}.")
        return value.lower()

    piped = setting("TrainingInputMode", "File", "FastFile", "Pipe") == "pipe"
    sharded = setting("S3DistributionType", "FullyReplicated", "ShardedByS3Key") == "shardedbys3key"
    wrapped = setting("RecordWrapperType", "None", "RecordIO") == "recordio"
    return _Channel(piped, sharded, piped and wrapped)


def _format(
    name: str, channel: _Channel, format: str, options: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Return the registry's name for a format, and its options with those the channel implies."""
    format = "lines" if format.lower() == "textline" else format.lower()
    if channel.wrapped and format != "recordio":
        raise ValueError(
            f"Channel {name!r} wraps each object in a RecordIO record, so it can't be read as "
            f"{format!r}. Set its RecordWrapperType to None, or pass format='RecordIO'."
        )
    if options.get("attribute_names") is not None and not channel.wrapped:
        raise ValueError(
            f"attribute_names is for an augmented manifest, which channel {name!r} delivers only "
            "with the TrainingInputMode Pipe and the RecordWrapperType RecordIO. Set both."
        )
    if channel.wrapped and options.get("dialect") is None:  # SageMaker itself wrote the frames
        options = options | {"dialect": "sagemaker"}
    return format, options
