import pytest
import torch
from torch import linalg

import fx2onnx
from tests.support import ANY, check, operators

EVERY_SIZE = ({0: ANY, 1: ANY, 2: ANY},)


def matrices(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def positive(a):
    return a @ a.mH + torch.eye(a.shape[-1])


def recomposed_svd(a):
    u, values, vh = linalg.svd(a, full_matrices=False)
    return values, (u * values.unsqueeze(-2)) @ vh, u.mH @ u, vh @ vh.mH


def recomposed_eigh(a):
    values, vectors = linalg.eigh(a)
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH


OF_SQUARES = {
    "inverse": lambda a: (linalg.inv(a), linalg.solve(a, a.flip(-1), left=False)),
    "determinant": lambda a: (linalg.det(a), *linalg.slogdet(a)),
    "cholesky": lambda a: torch.cholesky_inverse(linalg.cholesky(positive(a), upper=True), upper=True),
    "ldl": lambda a: linalg.ldl_factor(a),
    "eigh": recomposed_eigh,
    "exponential": lambda a: (linalg.matrix_exp(a), linalg.matrix_power(a, 5)),
}
OF_RECTANGLES = {
    "lu": lambda a: linalg.lu(a),
    "qr": lambda a: linalg.qr(a),
    "svd": recomposed_svd,
}


@pytest.mark.parametrize("name", OF_SQUARES)
def test_square_matrices_of_any_size(name):
    calls = matrices((2, 4, 4), (3, 7, 7), (1, 1, 1), (0, 3, 3))
    check(OF_SQUARES[name], *calls, dynamic_shapes=EVERY_SIZE, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", OF_RECTANGLES)
def test_tall_and_wide_matrices_share_a_graph(name):
    calls = matrices((2, 5, 3), (3, 4, 9), (1, 6, 6), (1, 1, 4))
    check(OF_RECTANGLES[name], *calls, dynamic_shapes=EVERY_SIZE, atol=1e-4)


@pytest.mark.parametrize("name", ["inverse", "eigh", "qr"])
def test_complex_matrices(name):
    check((OF_SQUARES | OF_RECTANGLES)[name], *matrices((4, 4), (4, 4), dtype=torch.complex64), atol=1e-4)


def test_tiny_matrices_need_no_loop_and_still_pivot():
    swapped = torch.tensor([[0.0, 2, 0], [1, 0, 0.5], [0, 0, 1]])
    assert "Loop" not in operators(check(lambda a: linalg.inv(a), torch.eye(3), swapped))


def test_determinants_of_a_static_size_are_one_operator():
    calls = matrices((2, 4, 4), (5, 4, 4), (0, 4, 4))
    assert operators(check(lambda a: a.det(), *calls, dynamic_shapes=({0: ANY},))) == ["Det"]


def test_singular_matrices():
    def measures(a):
        info = linalg.lu_factor_ex(a).info, linalg.cholesky_ex(a).info
        return (
            linalg.det(a),
            *linalg.slogdet(a),
            *info,
            linalg.matrix_rank(a),
            linalg.pinv(a),
            *recomposed_svd(a),
        )

    check(
        measures, torch.eye(4), torch.zeros(4, 4), torch.ones(4, 4), torch.diag(torch.tensor([2.0, 1, 0, 3]))
    )


def test_spectra_at_extreme_scales():
    (a,) = matrices((20, 20))
    check(lambda a: (linalg.svdvals(a), linalg.eigvalsh(a)), a, a * 1e-25, a * 1e25, rtol=1e-3, atol=0)


def test_least_squares_checks_the_rank_that_its_residuals_need():
    a, b = matrices((6, 3), (6, 2))
    program = check(lambda a, b: tuple(linalg.lstsq(a, b, driver="gelsd")), (a, b))
    with pytest.raises(Exception, match="full rank"):
        program(torch.ones(6, 3), b)


def test_general_eigenvalues_are_refused():
    with pytest.raises(fx2onnx.ExportError, match="eigh if the matrix is symmetric"):
        fx2onnx.export(lambda a: linalg.eigvals(a), (torch.eye(3),))
