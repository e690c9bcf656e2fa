"""Skip marks for tests that need platform-specific features."""

import os
import sys

import pytest

WINDOWS = sys.platform == "win32"

windows_only = pytest.mark.skipif(not WINDOWS, reason="tests Windows-specific behavior")
requires_replacing_open_files = pytest.mark.skipif(WINDOWS, reason="Windows cannot replace or truncate a mapped file")
requires_permission_bits = pytest.mark.skipif(WINDOWS, reason="Windows has no permission bits")
requires_symlinks = pytest.mark.skipif(WINDOWS, reason="symbolic links need a privilege on Windows")
requires_named_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
posix_only = pytest.mark.skipif(WINDOWS, reason="needs POSIX calls and limits")
