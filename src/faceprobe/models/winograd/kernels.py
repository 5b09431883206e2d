"""Compiled kernels of Winograd's F(4x4, 3x3) (Lavin and Gray 2016), on (N, H, W, C) float32 arrays.

A 4 x 4 output tile is `A' [(G g G') * (B' d B)] A`, for the filter `g` and the 6 x 6 input tile
`d`. Summed over channels, the elementwise product becomes 36 matrix products. A *strip* is one row
of tiles. Strips are numbered across the batch, and each kernel processes a range of them, so that
threads can divide the work. C and K are the numbers of input and output channels.
"""

import numpy as np
from numba import njit

G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24

_Rows = tuple[np.ndarray, ...]
# An integer literal would promote the arithmetic to float64.
_2, _4, _5, _8 = map(np.float32, (2, 4, 5, 8))
_compile_kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract"})
_compile_inline = njit(inline="always")


@_compile_inline
def _get_six_rows(rows: np.ndarray, i: int) -> _Rows:
    """Return `rows[i : i + 6]` as six separate arrays, so that Numba vectorizes loops over them."""
    return rows[i], rows[i + 1], rows[i + 2], rows[i + 3], rows[i + 4], rows[i + 5]


@_compile_inline
def _get_six_tile_rows(tiles: np.ndarray, i: int, tile: int) -> _Rows:
    """Return `tiles[i : i + 6, tile]` as six separate arrays that Numba knows to be contiguous."""
    return (
        tiles[i, tile],
        tiles[i + 1, tile],
        tiles[i + 2, tile],
        tiles[i + 3, tile],
        tiles[i + 4, tile],
        tiles[i + 5, tile],
    )


@_compile_inline
def _transform_input_rows(is_gradient: bool, d: _Rows, out: _Rows) -> None:
    """Apply Winograd's input transform along one axis of the six rows `d`, writing to `out`.

    The result is `B' d` in the notation of Lavin and Gray (2016). If `is_gradient` is true, `d` is
    the gradient of the convolution's output, and the result is `A` times its middle four rows.
    """
    d0, d1, d2, d3, d4, d5 = d
    o0, o1, o2, o3, o4, o5 = out
    if is_gradient:
        for c in range(len(o0)):
            a, b, e, f = d1[c], d2[c], d3[c], d4[c]
            o0[c], o5[c] = a, f
            o1[c], o2[c] = (a + e) + (b + f), (a + e) - (b + f)
            o3[c], o4[c] = (a + _4 * e) + (_2 * b + _8 * f), (a + _4 * e) - (_2 * b + _8 * f)
    else:
        for c in range(len(o0)):
            z, a, b, e, f, y = d0[c], d1[c], d2[c], d3[c], d4[c], d5[c]
            o0[c], o5[c] = _4 * z - _5 * b + f, _4 * a - _5 * e + y
            o1[c], o2[c] = (f - _4 * b) + (e - _4 * a), (f - _4 * b) - (e - _4 * a)
            o3[c], o4[c] = (f - b) + _2 * (e - a), (f - b) - _2 * (e - a)


@_compile_inline
def _transform_output_rows(m: _Rows, out: _Rows) -> None:
    """Apply Winograd's output transform along one axis: from six rows `m` to four rows `out`.

    The result is `A' m` in the notation of Lavin and Gray (2016).
    """
    m0, m1, m2, m3, m4, m5 = m
    o0, o1, o2, o3 = out
    for c in range(len(m0)):
        z, y, a, b, e, f = m0[c], m5[c], m1[c] + m2[c], m1[c] - m2[c], m3[c] + m4[c], m3[c] - m4[c]
        o0[c], o1[c], o2[c], o3[c] = z + a + e, b + _2 * f, a + _4 * e, b + _8 * f + y


@_compile_inline
def _get_row_or_padding(rows: np.ndarray, index: int, padding: np.ndarray) -> np.ndarray:
    return rows[index] if 0 <= index < len(rows) else padding


@_compile_kernel
def _to_tiles(is_gradient: bool, x: np.ndarray, start: int, stop: int, tiles: np.ndarray) -> None:
    """Apply Winograd's input transform to the 6 x 6 tiles of the (N, H, W, C) array `x`.

    Only the rows of tiles `start:stop`, numbered across the batch, are transformed. The result is
    written to `tiles`, which is (36, tile count, C). `is_gradient` selects the transform for the
    gradient of a convolution's output.
    """
    _, height, width, channels = x.shape
    strips_per_image, tiles_per_strip = (height + 3) // 4, (width + 3) // 4
    zeros = np.zeros(width * channels, np.float32)
    # The columns outside `inner` stay zero, and are the convolution's padding.
    strip = np.zeros((6, 4 * tiles_per_strip + 2, channels), np.float32)
    inner = slice(channels, (width + 1) * channels)
    s0, s1, s2, s3, s4, s5 = _get_six_rows(strip.reshape(6, -1), 0)
    for strip_index in range(start, stop):
        rows = x[strip_index // strips_per_image].reshape(height, -1)
        top = 4 * (strip_index % strips_per_image) - 1
        d = (
            _get_row_or_padding(rows, top, zeros),
            rows[top + 1],
            _get_row_or_padding(rows, top + 2, zeros),
            _get_row_or_padding(rows, top + 3, zeros),
            _get_row_or_padding(rows, top + 4, zeros),
            _get_row_or_padding(rows, top + 5, zeros),
        )
        strip_rows = s0[inner], s1[inner], s2[inner], s3[inner], s4[inner], s5[inner]
        _transform_input_rows(is_gradient, d, strip_rows)
        first_tile = (strip_index - start) * tiles_per_strip
        for i in range(6):
            for column in range(tiles_per_strip):
                out = _get_six_tile_rows(tiles, 6 * i, first_tile + column)
                _transform_input_rows(is_gradient, _get_six_rows(strip[i], 4 * column), out)


@_compile_kernel
def _from_tiles(tiles: np.ndarray, bias: np.ndarray, start: int, stop: int, y: np.ndarray) -> None:
    """Apply Winograd's output transform to the (36, tile count, K) array `tiles`, and add `bias`.

    The resulting 4 x 4 tiles are written to the (N, H, W, K) convolution output `y`, in the rows of
    tiles `start:stop`, which are numbered across the batch.
    """
    _, height, width, channels = y.shape
    strips_per_image, tiles_per_strip = (height + 3) // 4, (width + 3) // 4
    scratch = np.empty((4, width * channels), np.float32)  # Receives the rows below the image.
    strip = np.empty((6, 4 * tiles_per_strip, channels), np.float32)
    s0, s1, s2, s3, s4, s5 = _get_six_rows(strip.reshape(6, -1), 0)
    inner = slice(0, width * channels)
    for strip_index in range(start, stop):
        first_tile = (strip_index - start) * tiles_per_strip
        for i in range(6):
            for column in range(tiles_per_strip):
                m = _get_six_tile_rows(tiles, 6 * i, first_tile + column)
                row, left = strip[i], 4 * column
                if i == 1:  # Product (1, 1) contributes to all 16 outputs with a factor of 1.
                    for c in range(channels):
                        m[1][c] += bias[c]
                _transform_output_rows(m, (row[left], row[left + 1], row[left + 2], row[left + 3]))
        rows = y[strip_index // strips_per_image].reshape(height, -1)
        top = 4 * (strip_index % strips_per_image)
        out = (
            rows[top],
            _get_row_or_padding(rows, top + 1, scratch[1]),
            _get_row_or_padding(rows, top + 2, scratch[2]),
            _get_row_or_padding(rows, top + 3, scratch[3]),
        )
        strip_rows = s0[inner], s1[inner], s2[inner], s3[inner], s4[inner], s5[inner]
        _transform_output_rows(strip_rows, out)


@_compile_kernel
def convolve(
    x: np.ndarray,
    filters: np.ndarray,
    bias: np.ndarray,
    y: np.ndarray,
    start: int,
    stop: int,
    step: int,
) -> None:
    """Compute part of the output of a 3 x 3 convolution with Winograd's algorithm.

    The part is a range of strips. A strip is one row of 4 x 4 output tiles, and strips are numbered
    across the batch.

    Args:
        x: The (N, H, W, C) input.
        filters: The (36, C, K) filters, after Winograd's filter transform.
        bias: The (K,) bias.
        y: The (N, H, W, K) output, which is written in place.
        start: The index of the first strip.
        stop: The index after the last strip.
        step: The number of strips to process at a time.
    """
    tiles_per_strip = (x.shape[2] + 3) // 4
    tiles = np.empty((36, step * tiles_per_strip + 1, x.shape[3]), np.float32)
    products = np.empty((36, step * tiles_per_strip + 1, y.shape[3]), np.float32)
    for chunk_start in range(start, stop, step):
        chunk_stop = min(chunk_start + step, stop)
        tile_count = (chunk_stop - chunk_start) * tiles_per_strip
        _to_tiles(False, x, chunk_start, chunk_stop, tiles)
        for i in range(36):
            np.dot(tiles[i][:tile_count], filters[i], products[i][:tile_count])
        _from_tiles(products, bias, chunk_start, chunk_stop, y)


@_compile_kernel
def correlate(x: np.ndarray, gradient: np.ndarray, start: int, stop: int, step: int) -> np.ndarray:
    """Return the (36, K, C) gradient of a convolution's Winograd-transformed filters.

    The gradient is summed over a range of strips. A strip is one row of 4 x 4 output tiles, and
    strips are numbered across the batch.

    Args:
        x: The (N, H, W, C) input.
        gradient: The (N, H, W, K) gradient of the output.
        start: The index of the first strip.
        stop: The index after the last strip.
        step: The number of strips to process at a time.
    """
    tiles_per_strip = (x.shape[2] + 3) // 4
    in_channels, out_channels = x.shape[3], gradient.shape[3]
    input_tiles = np.empty((36, step * tiles_per_strip + 1, in_channels), np.float32)
    gradient_tiles = np.empty((36, step * tiles_per_strip + 1, out_channels), np.float32)
    total = np.empty((36, out_channels, in_channels), np.float32)
    product = np.empty((out_channels, in_channels), np.float32)
    for chunk_start in range(start, stop, step):
        chunk_stop = min(chunk_start + step, stop)
        tile_count = (chunk_stop - chunk_start) * tiles_per_strip
        _to_tiles(False, x, chunk_start, chunk_stop, input_tiles)
        _to_tiles(True, gradient, chunk_start, chunk_stop, gradient_tiles)
        for i in range(36):
            out = total[i] if chunk_start == start else product
            np.dot(gradient_tiles[i][:tile_count].T, input_tiles[i][:tile_count], out)
            if chunk_start != start:
                sums, terms = total[i].ravel(), product.ravel()
                for j in range(len(sums)):
                    sums[j] += terms[j]
    return total
