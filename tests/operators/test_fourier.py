import pytest
import torch
from torch import fft

from tests.support import ANY, check, operators

LENGTHS = ({1: ANY},)


def signals(*lengths):
    torch.manual_seed(0)
    return [torch.randn(2, length) for length in lengths]


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_any_length(norm, opset):
    def transforms(x):
        half = fft.rfft(x, norm=norm)
        return (
            half,
            fft.irfft(half, x.shape[1], norm=norm),
            fft.hfft(half, 7, norm=norm),
            fft.ifft2(x, norm=norm),
        )

    check(transforms, *signals(8, 1, 2, 15, 100), dynamic_shapes=LENGTHS, opset_version=opset)


@pytest.mark.parametrize(("length", "operator"), [(400, "MatMul"), (1024, "DFT"), (16000, "DFT")])
def test_accurate_at_static_lengths(length, operator):
    program = check(lambda x: fft.rfft(x, norm="ortho"), *signals(length), rtol=0, atol=1e-5)
    assert operator in operators(program)


def test_convolution_in_the_fourier_domain():
    (kernel,) = signals(5)

    def convolve(x):
        length = x.shape[1] + 4
        return fft.irfft(fft.rfft(x, length) * fft.rfft(kernel, length), length)

    check(convolve, *signals(12, 7, 33), dynamic_shapes=LENGTHS)


def test_frequencies_and_shifts():
    def axes(x):
        return fft.fftshift(fft.fftfreq(x.shape[1], 0.1)), fft.rfftfreq(x.shape[1]), fft.ifftshift(x)

    check(axes, *signals(6, 9, 1), dynamic_shapes=LENGTHS)


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 16, "window": torch.hann_window(16)},
        {
            "n_fft": 15,
            "hop_length": 4,
            "win_length": 11,
            "window": torch.hamming_window(11),
            "normalized": True,
        },
        {"n_fft": 12, "hop_length": 5, "window": torch.ones(12), "center": False, "onesided": False},
    ],
)
def test_short_time_transforms(options):
    def there_and_back(x):
        spectrum = torch.stft(x, return_complex=True, **options)
        return spectrum, torch.istft(spectrum * 1j, **options), torch.istft(spectrum, length=20, **options)

    check(there_and_back, *signals(48, 71, 25), dynamic_shapes=LENGTHS)
