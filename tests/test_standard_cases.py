"""A range of the standard cases takes only its own work, and does not depend on the range."""

import numpy as np
import pytest
from conftest import TINY_TASK

from burgers_rl import Task, UserError, evaluate


def sample_by_column(task, count, rng):
    """A smaller draw is no prefix of a larger one."""
    initial, force = rng.normal(size=(2, count, 8))
    return {"initial": initial, "force": force}


@pytest.mark.parametrize("keys", [{}, {"sampler": sample_by_column}, {"viscosity": [0.001, 0.01]}])
def test_standard_cases_subrange_equals_the_slice_of_a_larger_range(keys):
    task = Task(**TINY_TASK, **keys)
    whole, part = (evaluate("zero", task=task, range=span)[0].cases for span in ("0:300", "98:203"))
    assert part.numbers.tolist() == list(range(98, 203))
    for name, array in part.arrays().items():
        np.testing.assert_array_equal(array, whole.arrays()[name][98:203])


def test_standard_cases_single_case_simulates_no_other():
    batch_sizes = set()

    def record_batch_size(u, force, task):
        batch_sizes.add(len(u))
        return u + task.dt * force

    evaluate("zero", task=Task(**TINY_TASK, scheme=record_batch_size), range="150:151")
    assert batch_sizes == {1}


def test_standard_cases_range_past_the_end_is_rejected():
    with pytest.raises(UserError, match="999:1001 is outside the set of 1000"):
        evaluate("zero", task=Task(**TINY_TASK), range="999:1001")
