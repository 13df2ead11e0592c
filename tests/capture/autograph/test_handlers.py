"""The model's `except` clauses and context managers see what they do in eager, and nothing else."""

import contextlib

import pytest
import torch

import fx2onnx
from tests.capture.autograph.test_branches import every_path
from tests.support import ROWS, check


def bare_except(x):
    try:
        if x.mean() > 0:
            x = x * len(x)
    except:  # noqa: E722
        x = x * 0
    return x


def unhashable_size(x):
    try:
        return x * {4: 2.0, 7: 3.0}[x.shape[0]]
    except Exception:
        return x


def positive(x):
    assert x.mean() > 0
    return x * 2


def suppressed(x):
    with contextlib.suppress(AssertionError):
        x = positive(x)
    return x


def suppressed_in_a_stack(x):
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(AssertionError))
        torch._assert(x.mean() > 0, "negative")
        x = x * 2
    return x


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except AssertionError:
        pass


def own_context_manager(x):
    with forgiving():
        x = positive(x)
    return x


def raised_anew_and_caught(x):
    try:
        try:
            return positive(x)
        except AssertionError:
            raise KeyError from None
    except KeyError:
        return -x


def zero_division(x):
    try:
        return x * (1 / (len(x) - 1))
    except ZeroDivisionError:
        return x


def row_out_of_range(x):
    try:
        return x[3]
    except IndexError:
        return x[0] * 0


def item_out_of_range(x):
    try:
        return [row for row in x if row.sum() > 0][2]
    except IndexError:
        return x[0] * 0


def stack_of_nothing(x):
    try:
        return torch.stack([row for row in x if row.sum() > 0]).sum(0)
    except RuntimeError:
        return x[0] * 0


def maximum_of_nothing(x):
    try:
        return x[x > 0].max()
    except RuntimeError:
        return x.sum()


def sizes_that_do_not_broadcast(x):
    try:
        return (x + torch.ones(4, 6)).sum(0)
    except RuntimeError:
        return x[0]


def view_that_does_not_divide(x):
    try:
        return x.view(-1, 4).sum(0)
    except RuntimeError:
        return x[0, :4]


def kernel_that_lacks_a_dtype(x):
    try:
        return (x > 0).softmax(1)
    except RuntimeError:
        return x.softmax(0)


def failed_check(x):
    try:
        torch._check(x.shape[0] > 2)
    except RuntimeError:
        return -x
    return x


def exception_after_a_return(x):
    try:
        try:
            return x
        finally:
            positive(x)
    except AssertionError:
        x = x + 1
    return x * 3


def check_in_a_handler(x):
    try:
        positive(x[0])
    except:  # noqa: E722
        return x * {7: 2.0, 5: 3.0, 2: 4.0}[len(x)]
    return x


def truth_of_several_elements(x):
    try:
        return x * 2 if x[:, 0] else x
    except RuntimeError:
        return -x


HANDLED = [
    *(bare_except, unhashable_size, suppressed, suppressed_in_a_stack, own_context_manager),
    *(raised_anew_and_caught, zero_division, row_out_of_range, item_out_of_range, stack_of_nothing),
    *(maximum_of_nothing, sizes_that_do_not_broadcast, view_that_does_not_divide, kernel_that_lacks_a_dtype),
    *(failed_check, exception_after_a_return, check_in_a_handler, truth_of_several_elements),
]


@pytest.mark.parametrize("function", HANDLED)
def test_the_handler_runs_where_it_does_in_eager(function):
    check(function, *every_path(), dynamic_shapes=(ROWS,), verify=False)


def failure_by_value(x):
    try:
        return torch.linalg.cholesky(x.T @ x)
    except RuntimeError:
        return torch.eye(6)


def error_of_a_proxy(x):
    try:
        return x * float(x.numpy().max())
    except BaseException:
        return x


def message_is_read(x):
    try:
        return x[5]
    except IndexError as error:
        return x[0] * len(str(error))


@pytest.mark.parametrize(
    ("function", "reason"),
    [(failure_by_value, "catches the errors of linalg_cholesky"), (error_of_a_proxy, "handed to NumPy")],
)
def test_what_the_graph_cannot_follow_is_refused(function, reason):
    with pytest.raises(fx2onnx.CaptureError, match=reason):
        fx2onnx.export(function, (torch.ones(8, 6),), dynamic_shapes=(ROWS,))


def test_a_message_is_never_made_up():
    with pytest.warns(fx2onnx.ExportWarning, match="(?s)holds only where.*reads the message"):
        fx2onnx.export(message_is_read, (torch.ones(8, 6),), dynamic_shapes=(ROWS,))


def test_a_handler_for_other_errors_costs_nothing():
    def function(x):
        try:
            return torch.linalg.inv(x)
        except (ImportError, torch.OutOfMemoryError):
            return x

    check(function, torch.eye(3) * 2)
