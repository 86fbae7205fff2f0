#!/usr/bin/env python3
"""Run a What & How experiment as a Ray job. It takes the arguments of `ugp whathow`."""

import sys

from ugp.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["whathow", *sys.argv[1:]]))
