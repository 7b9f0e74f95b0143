"""Progress lines. They go to stderr; `logging.getLogger("gradckpt").setLevel("WARNING")` silences them."""

import logging
import sys


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("gradckpt")
log.addHandler(_Stderr())
log.setLevel(log.level or logging.INFO)
log.propagate = False
