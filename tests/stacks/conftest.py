import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _leave_no_trace():
    """The stacks keep their settings in the environment, and Accelerate in a singleton too."""
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
