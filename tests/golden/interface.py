"""The public interface as plain data, which names no module but the three public ones."""

import argparse
import inspect
import runpy
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import pyarrow as pa

import ringfeed
from golden.cases import registered

MODULES = ("ringfeed", "ringfeed.frameworks", "ringfeed_readers")
FORMATS = ("arrow", "csv", "jsonl", "lines", "npy", "parquet", "recordio", "tar", "tfrecord")
PROTOCOLS = {
    *("__iter__", "__len__", "__bool__", "__getitem__", "__enter__", "__exit__", "_repr_html_"),
    *("__arrow_c_schema__", "__arrow_c_stream__"),
}
# What the docs, the notebooks and `Reader` itself show of the objects that a reader is handed.
HANDED = {"source": ("columns", "files"), "split": ("file",), "split.file": ("path",)}
# Python passes these their arguments, so what they call them is their own affair.
_CALLED_BY_PYTHON = {"__getitem__", "__exit__"}
_MADE_BY_RINGFEED = ("Records", "TrainerMixin")  # users never call their constructors
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe():
    """Each section maps a name to what must stay true of it."""
    calls, names, values = {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.txt")
        path.write_text("to\nbe\n")
        examples, handed = _examples(path)
        for module in map(import_module, MODULES):
            names[module.__name__] = sorted(module.__all__)
            for name in module.__all__:
                thing, title = getattr(module, name), f"{module.__name__}.{name}"
                if callable(thing) and name not in _MADE_BY_RINGFEED:
                    calls[title] = _parameters(thing)
                if inspect.isclass(thing):
                    names[f"{title} bases"] = _foreign_bases(thing)
                    values[f"{title} abstract"] = sorted(getattr(thing, "__abstractmethods__", ()))
                if not inspect.isroutine(thing):
                    _add_members(title, examples.get(name, thing), names, calls)
        _add_members("Loader.stats()", examples["stats"], names, calls)
        names["Loader.stats().as_dict()"] = sorted(examples["stats"].as_dict())
        names["Loader.stats().stage_seconds"] = sorted(examples["stats"].stage_seconds)
        for title, thing in handed.items():
            names[title] = [name for name in HANDED[title] if hasattr(thing, name)]
    names["formats"] = ringfeed.registry.names()
    for name in FORMATS:
        # The last creator is the general one, and its first argument is the source.
        calls[f"format {name}"] = _parameters(ringfeed.registry[name][-1])[1:]
        names[f"format {name} suffixes"] = sorted(ringfeed.registry.suffixes(name))
    _add_command("ringfeed", _parser(), names, values)
    return {"names": names, "calls": calls, "values": values}


def _examples(path):
    """Instances, which have attributes that their classes lack, and what a reader is handed."""
    handed = {}

    class Spy(ringfeed.Reader):
        def schema(self):
            return pa.schema({"id": pa.int64()})

        def read(self, split, schema):
            handed.update({"source": self.source, "split": split, "split.file": split.file})
            handed["reader"] = self
            yield pa.record_batch({"id": [1]})

    with registered(spy=Spy):
        ringfeed.read(path, "spy").head()
    readers, records = import_module("ringfeed_readers"), ringfeed.read(path)
    loader = ringfeed.Loader(records, 1, num_workers=0, rank=0, world_size=1)
    examples = {
        "Loader": loader,
        "Pad": ringfeed.Pad("a", fill=0),
        "ReadError": ringfeed.ReadError("a.txt", "a cause"),
        "Reader": handed.pop("reader"),
        "Records": records,
        "Stack": ringfeed.Stack(["a"]),
        "TensorId": ringfeed.TensorId("a"),
        "stats": loader.stats(),
    }
    for name in ("RecordIOReader", "TFRecordReader", "TextLineRecordReader"):
        examples[name] = getattr(readers, name)(path)
    return examples, handed


def _is_ours(cls):
    return cls.__module__.startswith("ringfeed")


def _foreign_bases(cls):
    """What `except` and `isinstance` can rely on."""
    known = ("Exception", "RuntimeError", "IterableDataset")
    return [base.__name__ for base in cls.__mro__ if base.__name__ in known]


def _add_members(title, thing, names, calls):
    cls = thing if inspect.isclass(thing) else type(thing)
    found = {name for base in filter(_is_ours, cls.__mro__) for name in vars(base)}
    found |= set(getattr(thing, "__dict__", ()))
    public = sorted(name for name in found if not name.startswith("_") or name in PROTOCOLS)
    names[f"{title} members"] = public
    for name in public:
        member = inspect.getattr_static(thing, name)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        if is_method and name not in _CALLED_BY_PYTHON:
            calls[f"{title}.{name}"] = _parameters(getattr(thing, name))


def _parameters(function):
    """Each is its name, its kind and, if it has one, its default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception with the built-in constructor
        return []
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in parameters
    ]


def _parser():
    """The parser of `python -m ringfeed`, caught as it is about to be used."""
    caught = []

    def catch(parser, *_, **__):
        caught.append(parser)
        raise SystemExit

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch),
        mock.patch.object(argparse.ArgumentParser, "parse_args", catch),
        mock.patch.object(sys, "argv", ["ringfeed"]),
        suppress(SystemExit),
    ):
        runpy.run_module("ringfeed", run_name="__main__")
    return caught[0]


def _add_command(title, parser, names, values):
    required = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            names[f"$ {title}"] = sorted(action.choices)
            for name, command in action.choices.items():
                _add_command(f"{title} {name}", command, names, values)
        elif action.required:
            required.append([action.option_strings, action.nargs])
        else:
            for flag in action.option_strings:
                values[f"$ {title} {flag}"] = {"nargs": action.nargs, "default": action.default}
    values[f"$ {title} required"] = required


def breaks(old, new):
    """How a call that was written for the parameters `old` can go wrong with `new`."""
    found, now = [], {name: (at, kind, rest) for at, (name, kind, *rest) in enumerate(new)}
    for position, (name, kind, *default) in enumerate(old):
        if kind in _VARIADIC:
            if kind not in (parameter[1] for parameter in new):
                found.append(f"*{name} is gone")
        elif name not in now:
            found.append(f"{name} is gone")
        else:
            new_position, new_kind, new_default = now[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                found.append(f"{name} is now {new_kind}")
            elif kind in _POSITIONAL and new_position != position:
                found.append(f"{name} has moved")
            if default and new_default != default:
                found.append(f"{name} has lost its default of {default[0]}")
    known = {parameter[0] for parameter in old}
    for name, kind, *default in new:
        if name not in known and kind not in _VARIADIC and not default:
            found.append(f"{name} is new and required")
    return found
