"""Marks for tests that not every operating system can run."""

import os

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
needs_on_disk = pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="OnDisk needs posix_fallocate")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals, links or permissions")
