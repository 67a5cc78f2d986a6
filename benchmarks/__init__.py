"""ringfeed and its peers, doing the same jobs in turns. Run `python -m benchmarks --help`."""
