"""The handler that writes the `ugp` logger to standard error."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because the progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Log at INFO to standard error, unless the program has added a handler to the `ugp` logger."""
    logger = logging.getLogger("ugp")
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
