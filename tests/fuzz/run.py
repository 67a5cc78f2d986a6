"""Build and run fuzz targets under ASan and UBSan. See docs/internals/fuzzing.md."""

import argparse
import hashlib
import os
import re
import runpy
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "fuzz"
INCLUDES = [ROOT / "readers" / "native", ROOT / "loader" / "native", HERE]
# GCC needn't collect its own garbage while it holds less than 2 GB.
COMPILER = ["g++", "-std=c++17", "-g1", "--param=ggc-min-heapsize=2000000"]
SHORT_RUNS = 2000  # for so few, the build takes longer than the run
CHECKS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fsanitize-coverage=trace-pc",
]
SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "max_allocation_size_mb=1024:quarantine_size_mb=32:malloc_context_size=4"
    ":handle_sigill=1:handle_sigtrap=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


def targets(folder=HERE):
    return sorted(path.stem for path in folder.glob("*.cpp") if path.stem != "driver")


def _sources(path, found):
    """The text of a file and of every header of ours that it includes, by path."""
    found[path] = path.read_text()
    for name in re.findall(r'^#include "(.+)"', found[path], re.MULTILINE):
        places = ((folder / name).resolve() for folder in [path.parent, *INCLUDES])
        header = next((place for place in places if place.exists()), None)
        if header and header not in found:
            _sources(header, found)
    return found


def _compile(source, flags):
    """What `source` compiles to, kept under a hash of all that goes into it."""
    version = subprocess.check_output([COMPILER[0], "--version"])
    inputs = [version, COMPILER, flags, *_sources(source, {}).values()]
    output = BUILD / f"{source.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    if not output.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        unfinished = output.with_suffix(f".{os.getpid()}")
        includes = [f"-iquote{folder}" for folder in INCLUDES]
        subprocess.run([*COMPILER, *includes, source, *flags, "-o", unfinished], check=True)
        unfinished.replace(output)
    return output


def _flags_for(runs):
    """A short run's UBSan checks trap, which is quicker to build and to run.

    A trap's report gives the line but not the cause. A replay, which has no runs, gives both.
    """
    if runs is None or runs > SHORT_RUNS:
        return ["-O1"]
    return ["-O0", "-fsanitize-undefined-trap-on-error"] if runs else ["-O0"]


def build(name, folder=HERE, runs=None):
    driver = _compile(HERE / "driver.cpp", ["-O1", "-c"])
    return _compile(folder / f"{name}.cpp", [*_flags_for(runs), *CHECKS, str(driver)])


def fuzz(name, *, runs=None, seconds=None, seed=0, inputs=None, folder=HERE, findings=BUILD):
    """Run one target on `inputs`, or its seeds, and their mutations. Returns (passed, report)."""
    program = build(name, folder, runs)
    if inputs is None:
        inputs = runpy.run_path(str(folder / f"{name}_seeds.py"))["seeds"]()
    with tempfile.TemporaryDirectory() as scratch:
        seeds, current = Path(scratch, "seeds"), Path(scratch, "current")
        seeds.write_bytes(b"".join(struct.pack("<I", len(data)) + data for data in inputs))
        limits = [2**63 if runs is None else runs, "inf" if seconds is None else seconds]
        done = subprocess.run(
            [program, seeds, current, str(seed), *map(str, limits)],
            env=SANITIZER_OPTIONS | os.environ,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode == 0:
            return True, f"{name}: {done.stdout.strip()}, seed {seed}, no finding"
        report = f"{done.stderr}\n{name}: failed with status {done.returncode}, seed {seed}."
        if current.exists():
            held = current.read_bytes()
            data = held[8 : 8 + struct.unpack_from("<Q", held)[0]]
            saved = findings / f"finding-{name}-{hashlib.sha256(data).hexdigest()[:16]}"
            saved.write_bytes(data)
            report += f" To repeat it: python tests/fuzz/run.py {name} --replay {saved}"
        return False, report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(targets())}")
    limit = parser.add_mutually_exclusive_group(required=True)
    limit.add_argument("--seconds", type=float, help="CPU time for each target")
    limit.add_argument("--runs", type=int, help="mutated inputs for each target")
    limit.add_argument("--replay", type=Path, metavar="FILE", help="run one saved input")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.names:
        if name not in targets():
            parser.error(f"unknown target {name!r}. Known: {', '.join(targets())}.")
    sys.path.append(str(HERE.parent))  # seeds may use the tests' writers
    settings = {"runs": options.runs, "seconds": options.seconds, "seed": options.seed}
    if options.replay:
        settings |= {"runs": 0, "inputs": [options.replay.read_bytes()]}
    failures = 0
    for name in options.names or targets():
        passed, report = fuzz(name, **settings)
        print(report, flush=True)
        failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
