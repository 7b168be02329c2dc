"""The `kimi-k3` command as a script, for the benchmarks that start it. It needs no installed entry point."""

import sys

from kimi_k3.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
