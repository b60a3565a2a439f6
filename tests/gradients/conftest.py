import pytest

from ortbridge._autodiff import registry
from ortbridge._graph.expansions.registry import KEPT_WHOLE


@pytest.fixture(autouse=True)
def restored_rules():
    """Rules that a test registers end with it."""
    tables = [registry.USER_RULES, KEPT_WHOLE]
    copies = [table.copy() for table in tables]
    yield
    for table, copy in zip(tables, copies, strict=True):
        table.clear()
        table.update(copy)
