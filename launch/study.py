#!/usr/bin/env python3
"""Run a study as a Ray job. It takes the flags of `ugp study`."""

import sys

from ugp.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["study", *sys.argv[1:]]))
