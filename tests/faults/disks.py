"""Faults for a process that is writing. Each takes a number, and comes later as that grows.

What a kill leaves on the disk changes only in a call on a file, so faults come before each of those calls, and in the
middle of a write.
"""

import errno
import io
import os
import signal
import sys
from functools import partial
from itertools import count

TAKE_ROOM = {"open", "write", "writelines", "flush", "fsync", "mkdir"}
CHANGES = TAKE_ROOM | {"close", "replace", "rename", "unlink", "rmdir"}


def is_on_a_file(function, names):
    owner = getattr(function, "__self__", None)
    if isinstance(owner, io.StringIO | io.BytesIO):
        return False
    return function.__name__ in names and getattr(owner, "__name__", type(owner).__module__) in ("posix", "io", "_io")


def at_call(number, names, act):
    calls = count()

    def hook(_, event, function):
        if event == "c_call" and is_on_a_file(function, names) and next(calls) == number:
            act()

    sys.setprofile(hook)


def kill_at_call(number):
    at_call(number, CHANGES, lambda: os.kill(os.getpid(), signal.SIGKILL))


def fill_at_call(number):
    def refuse():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    at_call(number, TAKE_ROOM, refuse)


def limit_files(action, number):
    """The system lets each file grow to so many bytes, and then fails the write or kills the process."""
    import resource  # which Windows lacks

    signal.signal(signal.SIGXFSZ, action)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (3**number - 1,) * 2)


FAULTS = {
    "kill": kill_at_call,
    "full": fill_at_call,
    "kill in a write": partial(limit_files, signal.SIG_DFL),
    "full in a write": partial(limit_files, signal.SIG_IGN),
}
