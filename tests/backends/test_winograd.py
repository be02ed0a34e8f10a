"""Winograd's method must keep an outlier, a NaN or an infinity to the outputs whose window holds it."""

import dataclasses

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import dunnock
from dunnock.backends.cpu.kernels.winograd import WinogradKernel
from dunnock.backends.cpu.lowering import tuning, winograd

CHANNELS, FILTERS, SIZE = 19, 16, 11
NO_DATA = [np.nan, np.inf, -np.inf, -3.4e38, 1e30, 1e20, 1e9, -9999]


@pytest.fixture(params=[2, 4], ids=["2x2", "4x4"], autouse=True)
def side(request, monkeypatch):
    def choose(unit, micro, height, width, channels, filters, *, is_constant, **_):
        plan = tuning._plan_winograd(unit, micro, request.param, 9, channels, filters, is_constant, False)
        return dataclasses.replace(plan, block=5)

    monkeypatch.setattr(tuning, "choose_winograd", choose)


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def convolver(weights, is_constant=True, threads=1):
    g = dunnock.GraphBuilder()
    x = g.input("x", np.float32, ("batch", SIZE, SIZE, CHANNELS))
    filters = weights.transpose(3, 0, 1, 2)
    w = g.constant(filters) if is_constant else g.input("w", np.float32, filters.shape)
    session = g.build({"y": g.relu(g.conv(x, w, padding="same"))}).compile(backends=["cpu"], threads=threads)
    return lambda x: session.run({"x": x} if is_constant else {"x": x, "w": filters})["y"]


def assert_is_direct(actual, x, weights):
    """Each output may err by a share of the terms in its own window, and by nothing else."""
    windows = sliding_window_view(np.pad(x.astype(np.float64), [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    with np.errstate(all="ignore"):
        expected = np.maximum(np.einsum("bhwcyx,yxcf->bhwf", windows, weights), 0)
        bound = 1e-5 * np.einsum("bhwcyx,yxcf->bhwf", np.abs(windows), np.abs(weights))
    is_finite = np.isfinite(bound)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert (np.abs(actual[is_finite] - expected[is_finite]) <= bound[is_finite]).all()


def spiked(value, channels):
    """Each image has it at another place in a tile, or at the border."""
    places = [*np.ndindex(4, 4), (SIZE - 1, SIZE - 1), (SIZE - 1, 5), (4, SIZE - 2)]
    x = noise(len(places), SIZE, SIZE, CHANNELS)
    for image, (row, column) in zip(x, places):
        image[row, column, channels] = value
    return x


@pytest.mark.parametrize("taps", ["kept", "recovered", "given"])
def test_a_no_data_value_stays_in_its_windows(taps, monkeypatch):
    if taps == "recovered":
        monkeypatch.setattr(winograd, "_MOST_KEPT_BYTES", 0)
    weights = noise(3, 3, CHANNELS, FILTERS)
    weights = (weights + np.sign(weights)) / 100
    convolve = convolver(weights, is_constant=taps != "given")
    for value in NO_DATA:
        for channels in (CHANNELS - 1, slice(None)):
            x = spiked(value, channels)
            assert_is_direct(convolve(x), x, weights)
    for x in (np.where(spiked(99, 0) == 99, np.float32(-9999), 0), noise(1, SIZE, SIZE, CHANNELS) * 5e37):
        assert_is_direct(convolve(x), x, weights)


def test_a_pruned_weight_stays_zero(monkeypatch):
    monkeypatch.setattr(winograd, "_MOST_KEPT_BYTES", 0)
    weights = noise(3, 3, CHANNELS, FILTERS)
    weights[weights < 0] = 0
    convolve = convolver(weights)
    for x in (spiked(np.inf, 3), spiked(1e20, 3)):
        assert_is_direct(convolve(x), x, weights)


def test_a_channel_in_large_units_hides_no_outlier_in_another():
    x, weights = spiked(-9999, 1), noise(3, 3, CHANNELS, FILTERS)
    x[..., 0] *= 1e5
    weights[:, :, 0] /= 1e5
    assert_is_direct(convolver(weights)(x), x, weights)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_bad_weight_spoils_only_what_it_multiplies(is_constant):
    x = np.maximum(noise(1, SIZE, SIZE, CHANNELS), 0)
    for value in (np.nan, np.inf, 1e30, 1e6):
        weights = noise(3, 3, CHANNELS, FILTERS)
        weights[0, 1, CHANNELS - 1, 5] = value
        assert_is_direct(convolver(weights, is_constant)(x), x, weights)


def test_threads_give_the_same_bytes():
    x, weights = spiked(-9999, 0), noise(3, 3, CHANNELS, FILTERS)
    np.testing.assert_array_equal(convolver(weights, threads=3)(x), convolver(weights)(x))


def test_ordinary_tiles_are_not_convolved_directly(monkeypatch, tmp_path):
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(WinogradKernel, "_convolve_directly", lambda *_: None)
    weights, x = noise(3, 3, CHANNELS, FILTERS), noise(1, SIZE, SIZE, CHANNELS)
    convolve = convolver(weights)
    for ordinary in (x, np.maximum(x, 0), x * 1e-20, x * 1e6, x * 0):
        assert_is_direct(convolve(ordinary), ordinary, weights)
    with pytest.raises(AssertionError):
        assert_is_direct(convolve(spiked(-9999, 0)), spiked(-9999, 0), weights)
