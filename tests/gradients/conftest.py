from unittest.mock import patch

import pytest

from ortbridge._tracing.user_rules import REGISTERED


@pytest.fixture(autouse=True)
def restored_rules():
    """Rules that a test registers end with it."""
    with patch.dict(REGISTERED):
        yield
