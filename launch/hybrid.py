#!/usr/bin/env python3
"""Train the hybrid agent as a Ray job. It takes the flags of `ugp train`."""

import sys

from ugp.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
