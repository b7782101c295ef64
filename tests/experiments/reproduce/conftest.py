import pytest
import torch
from threadpoolctl import threadpool_limits

from pipelines.reporting import plots


@pytest.fixture
def fast_plots(monkeypatch):
    """Disable constrained layout, which takes longer than drawing the plots."""
    monkeypatch.setitem(plots._STYLE, "figure.constrained_layout.use", False)


@pytest.fixture
def single_thread():
    """Use one thread, as a Ray worker does. Networks this small are slower on more."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(thread_count)
