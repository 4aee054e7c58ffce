"""Programs other than Python that some tests need."""

import os
import shutil


def require(program):
    """Skip the test if the program is missing. With REQUIRE_PROGRAMS set, as in CI, fail it."""
    if not shutil.which(program):
        import pytest  # here, since the workers of a simulated GPU load this file too

        give_up = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        give_up(f"needs {program}")
