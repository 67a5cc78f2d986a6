"""`python -m ringfeed`, which is the `ringfeed` command."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
