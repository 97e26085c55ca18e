"""In the test run our warnings are errors, and those of other libraries are silent."""

import warnings

import pytest


def warn_from(module, category):
    warnings.warn_explicit("mind this", category, "any.py", 1, module)


@pytest.mark.parametrize("module", ["ckpt_service", "ckpt_service.state.parts", __name__])
@pytest.mark.parametrize("category", [UserWarning, DeprecationWarning])
def test_a_warning_that_points_at_our_code_is_an_error(module, category):
    with pytest.raises(category, match="mind this"):
        warn_from(module, category)


@pytest.mark.parametrize(
    "category", [pytest.PytestUnraisableExceptionWarning, pytest.PytestUnhandledThreadExceptionWarning]
)
def test_an_exception_that_nobody_catches_is_an_error(category):
    with pytest.raises(category):
        warn_from("_pytest", category)


@pytest.mark.parametrize("module", ["torch.jit", "testsuite"])
def test_a_warning_of_another_library_is_silent(module):
    with warnings.catch_warnings(record=True) as shown:
        warn_from(module, DeprecationWarning)
    assert shown == []
