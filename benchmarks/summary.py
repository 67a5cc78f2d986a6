"""Turn the files of `python -m benchmarks --json` into Markdown tables and a chart."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from .harness import chart
from .harness.report import Result, compact, table
from .harness.trial import RINGFEED
from .workloads import WORKLOADS

# The README's chart has one workload for each kind of data.
HEADLINE = {
    "docs_jsonl",
    "clicks_csv",
    "clicks_parquet",
    "clicks_tfrecord",
    "photos_folders",
    "tokens_bin",
    "chats_parquet",
}


def load(paths: list[Path]) -> tuple[list[dict[str, str]], list[Result]]:
    """A later file replaces a workload whole, so that no ratio mixes two runs."""
    found = {}
    for path in paths:
        try:
            document = json.loads(path.read_text())
            for fields in document["results"]:
                name = WORKLOADS[fields["workload"]].name
                found[name] = document["setting"], Result(**fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            advice = "Pass a file that `python -m benchmarks --json` wrote."
            raise SystemExit(f"{path} can't be read: {error!r}. {advice}") from None
    kept = [found[name] for name in WORKLOADS if name in found]
    return [setting for setting, _ in kept], [result for _, result in kept]


def markdown(settings: list[dict[str, str]], results: list[Result]) -> str:
    facts = dict.fromkeys(f"- {key}: {value}" for s in settings for key, value in s.items())
    timed = [result for result in results if RINGFEED in result.rounds]
    header = [
        "Workload",
        "ringfeed rows/s",
        "Fastest loader",
        "Ratio",
        "Fastest of any kind",
        "Ratio",
    ]
    ratios = table(header, map(_ratios, timed), left=(0, 2, 4))
    baselines = [
        [f"`{result.workload}`", *_comparison(result, peer)]
        for result in timed
        if (peer := result.baseline())
    ]
    if baselines:
        ratios += f"\n\n{table(['Workload', 'Usual loader', 'Ratio'], baselines, left=(0, 1))}"
    costs = table(
        ["Workload", "Contender", "Rows/s", "CPU s per million rows", "Peak MB", "Without files"],
        (row for result in timed for row in _costs(result)),
        left=(0, 1),
    )
    notes = [note for result in results for note in _notes(result)]
    marks = {
        "†": "One round only, being under half the best of its kind.",
        "‡": "Timed on part of its first epoch.",
    }
    notes += [f"- {mark} {meaning}" for mark, meaning in marks.items() if mark in costs]
    return "\n\n".join(filter(None, ["\n".join(facts), ratios, costs, "\n".join(notes)]))


def _ratios(result: Result) -> list[str]:
    cells = [f"`{result.workload}`", compact(result.median(RINGFEED))]
    for loader in (True, False):
        peer = result.fastest(loader=loader)
        cells += _comparison(result, peer) if peer else ["", ""]
    return cells


def _comparison(result: Result, peer: str) -> list[str]:
    return [f"{result.title(peer)} {compact(result.median(peer))}", f"{result.ratio(peer):.2f}x"]


def _costs(result: Result) -> Iterator[list[str]]:
    """ringfeed, and the peers that its ratios are taken to."""
    rivals = [result.fastest(loader=True), result.fastest(loader=False), result.baseline()]
    for name in dict.fromkeys([RINGFEED, *filter(None, rivals)]):
        title = result.title(name)
        if name in result.pruned:
            title += " †"
        if name in result.partly_timed():
            title += " ‡"
        yield [
            f"`{result.workload}`" if name == RINGFEED else "",
            title,
            compact(result.median(name)),
            compact(result.median(name, "cpu_seconds_per_million_rows")),
            f"{result.median(name, 'peak_bytes') / 1e6:,.0f}",
            f"{result.median(name, 'peak_bytes_without_files') / 1e6:,.0f}",
        ]


def _notes(result: Result) -> Iterator[str]:
    """A missing peer may have been the fastest, so the tables never pass over one in silence."""
    yield from (f"- `{result.workload}`: **failed**: {name}." for name in result.failed)
    yield from (f"- `{result.workload}`: skipped: {name}." for name in result.skipped)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.summary", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="later ones win")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="also draw the ratios here")
    parser.add_argument("--headline", type=Path, metavar="SVG", help="draw a few of them here")
    options = parser.parse_args(arguments)
    settings, results = load(options.files)
    print(markdown(settings, results))
    if options.chart:
        options.chart.write_text(chart.svg(results), encoding="utf-8")
    if options.headline:
        chosen = [result for result in results if result.workload in HEADLINE]
        options.headline.write_text(chart.svg(chosen), encoding="utf-8")


if __name__ == "__main__":
    main()
