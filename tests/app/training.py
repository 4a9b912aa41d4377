"""Run the training job with a say in its course."""

import signal

from holdall.app.clicks import LABEL
from holdall.app.training.crew import ALONE
from holdall.app.training.job import Job, Listener, run
from holdall.data.training.preparation import Request
from tests.data.files import quiet


def run_job(data, out, crew=ALONE, *, progress=None, news=quiet, seed=0, **options):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background
    job = Job(request=Request(data=data, label=LABEL, seed=seed), out=out, **options)
    return run(job, Listener(progress or quiet, news=news), crew)


class Stop:
    """Hears of a job's progress, and presses Ctrl-C after so many steps, or raises an error."""

    def __init__(self, steps, error=None):
        self._steps, self._error = steps, error

    def __call__(self, doing, _):
        self._steps -= doing.startswith("Epoch")
        if self._steps == 0:
            self._steps = -1
            if self._error:
                raise self._error
            signal.raise_signal(signal.SIGINT)
