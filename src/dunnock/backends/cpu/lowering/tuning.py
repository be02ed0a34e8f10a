"""Chooses tiles, blocks and algorithms from a model of the core. Any choice is correct; only speed depends on it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from dunnock.backends.cpu.gemm.float32 import Float32
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel, Tile
from dunnock.backends.cpu.target import VectorUnit
from dunnock.ir.dims import Dim

_LEAST_BATCHED_EXTENT = 32
_UNKNOWN_EXTENT = 840
"""Large, and a multiple of every likely tile."""
_LEAST_PASS_DEPTH = 128
_LEAST_WINOGRAD_CHANNELS = 16
_MOST_TRANSFORMED_BYTES = 10 << 20
"""Of weights that arrive at run time, and so are transformed into the arena at each run."""
_WINOGRAD_MARGIN = 0.8
"""Its weights take up to 4 times the memory, so it must win by this much."""


def typical(extent: Dim) -> int:
    """The size to tune for. A large multiple of one dynamic dimension is taken to be a batch, of one."""
    if isinstance(extent, int):
        return max(extent, 1)
    match list(extent.terms.items()):
        case [((_,), factor)] if factor >= _LEAST_BATCHED_EXTENT:
            return factor
    return _UNKNOWN_EXTENT


def is_often_few(rows: Dim) -> bool:
    """A lone dynamic dimension may be a batch, of one."""
    return rows <= 2 if isinstance(rows, int) else [(len(atoms), by) for atoms, by in rows.terms.items()] == [(1, 1)]


def _cycles(unit: VectorUnit, micro: MicroKernel, tile: Tile, rows: int, columns: int) -> float:
    """For one step of depth."""
    whole, rest = divmod(rows, tile.rows)
    last = micro.cycles(unit, rest, tile.vectors) if rest else 0
    return math.ceil(columns / tile.columns) * (whole * micro.cycles(unit, tile.rows, tile.vectors) + last)


@functools.lru_cache(1024)
def choose_tile(unit: VectorUnit, micro: MicroKernel, rows: int, columns: int, depth: int) -> Tile:
    """A panel must leave room in the cache for the next one, and for the rows. A tile of rows reads it only once."""
    fitting = (
        tile
        for tile in micro.tiles(unit)
        if tile.vectors <= 2 or rows <= tile.rows or micro.step_bytes * depth * tile.columns <= unit.cache_bytes // 4
    )
    return min(fitting, key=lambda tile: _cycles(unit, micro, tile, rows, columns))


def choose_passes(unit: VectorUnit, rows: int, columns: int, depth: int, parts: int) -> int:
    """How many shares to take a float32 panel in. It divides `parts`."""
    tile = choose_tile(unit, Float32(), rows, columns, 1)
    size = 4 * depth * tile.columns
    if rows <= tile.rows or size <= unit.cache_bytes // 4:
        return 1
    counts = range(math.ceil(size / (unit.cache_bytes // 6)), max(depth // _LEAST_PASS_DEPTH, 1) + 1)
    return next((count for count in counts if parts % count == 0), 1)


def repays_lines(unit: VectorUnit, micro: MicroKernel, lines: int, width: int, columns: int, depth: int) -> bool:
    """Whether tiles that keep to one line of an image waste little, and the weights can stay cached between lines."""
    by_line, whole = (
        _cycles(unit, micro, choose_tile(unit, micro, rows, columns, depth), rows, columns)
        for rows in (width, lines * width)
    )
    return micro.step_bytes * depth * columns <= unit.cache_bytes // 4 and lines * by_line <= 1.05 * whole


def choose_whole_tile(unit: VectorUnit, rows: int, columns: int) -> Tile:
    """For a float32 kernel whose last tile costs as much as any other, and whose left elements lie apart."""
    unit, micro = replace(unit, multiplies_by_lane=False), Float32()
    return min(
        (tile for tile in micro.tiles(unit) if tile.vectors <= 4),
        key=lambda tile: _cycles(unit, micro, tile, math.ceil(rows / tile.rows) * tile.rows, columns),
    )


def choose_gradient_block(unit: VectorUnit, threads: int, tile: Tile, tiles: int, panels: int) -> int:
    """As many tiles to a task as keep their accumulators in the cache, while the tasks share out evenly."""
    blocks = math.ceil(tiles / max(unit.cache_bytes // 4 // (4 * tile.rows * tile.columns), 1))
    while blocks < tiles and blocks * panels % threads and blocks * panels < 8 * threads:
        blocks += 1
    return max(math.ceil(tiles / max(blocks, 1)), 1)


@dataclass(frozen=True)
class Blocking:
    tiles: int
    prefetches: bool


def choose_blocking(
    unit: VectorUnit,
    threads: int,
    tile: Tile,
    rows: int,
    columns: int,
    column_bytes: int,
    row_bytes: int,
    is_packed: bool,
) -> Blocking:
    """Small weights stay in the cache while short blocks of rows pass; large ones pass once for each long block."""
    streams = column_bytes * columns > unit.cache_bytes // 2
    room = unit.cache_bytes // 2 if streams or not is_packed else unit.first_cache_bytes // 2
    most = max(room // (row_bytes * tile.rows), 1)
    all_tiles, panels = math.ceil(rows / tile.rows), math.ceil(columns / tile.columns)
    blocks = max(math.ceil(all_tiles / most), math.ceil(2 * threads / panels) if threads > 1 and is_packed else 1)
    return Blocking(math.ceil(all_tiles / blocks), streams and is_packed)


def long_blocking(unit: VectorUnit, tile: Tile, row_bytes: int) -> Blocking:
    """Where packing a panel again would cost more than reading the rows from the shared cache."""
    return Blocking(max(4 * unit.cache_bytes // (row_bytes * tile.rows), 1), False)


@dataclass(frozen=True)
class WinogradPlan:
    side: int
    micro: MicroKernel
    tile: Tile
    block: int
    prefetches: bool
    cycles: float


def _plan_winograd(
    unit: VectorUnit,
    micro: MicroKernel,
    side: int,
    count: int,
    channels: int,
    filters: int,
    is_constant: bool,
    is_batched: bool,
) -> WinogradPlan:
    points = (side + 2) ** 2
    weight_bytes = micro.step_bytes * points * channels * filters
    streams = weight_bytes > unit.cache_bytes
    # Weights from beyond the cache should serve many tiles; with nearer ones, the tiles themselves should stay near.
    most = max(unit.cache_bytes // (1 if streams else 4) // (micro.step_bytes * points * channels), 16)
    blocks = math.ceil(count / most)

    def gemm_cycles(tile: Tile, block: int) -> float:
        whole, rest = divmod(count, block)
        last = min(math.ceil(rest / tile.rows) * tile.rows, block)
        full, partial = (_cycles(unit, micro, tile, rows, filters) for rows in (block, last))
        return points * channels * (whole * full + partial)

    even = math.ceil(count / blocks)
    options = [
        (tile, block)
        for tile in micro.tiles(unit)
        if tile.vectors <= 4 and (is_constant or filters % tile.columns == 0)
        for block in (even, math.ceil(even / tile.rows) * tile.rows if blocks > 1 else even)
    ]
    tile, block = min(options, key=lambda option: gemm_cycles(*option))
    transforms = count * points * 4 * (channels + filters) / unit.lanes
    cycles = max(gemm_cycles(tile, block), weight_bytes / unit.memory_rate) + transforms
    if is_batched and blocks == 1 and weight_bytes > 3 * unit.cache_bytes:
        # Small images share each reading of the weights, if whole tiles serve a lone image about as well.
        exact = min((t for t, _ in options if count % t.rows == 0), key=lambda t: gemm_cycles(t, count))
        if gemm_cycles(exact, count) < 1.1 * gemm_cycles(tile, block):
            tile = exact
            block = count * (2 * most // count)
    return WinogradPlan(side, micro, tile, block, streams, cycles)


def choose_winograd(
    unit: VectorUnit,
    micro: MicroKernel,
    height: Dim,
    width: Dim,
    channels: int,
    filters: int,
    *,
    is_constant: bool,
    is_batched: bool,
    direct_speed: float = 1,
) -> WinogradPlan | None:
    """For a 3x3 convolution with results of `height` by `width`. None where the direct form is about as fast.

    `direct_speed` is the direct form's rate of multiply-adds over float32's.
    """
    if min(channels, filters) < _LEAST_WINOGRAD_CHANNELS or (
        not is_constant and (filters % unit.lanes or 4 * 36 * channels * filters > _MOST_TRANSFORMED_BYTES)
    ):
        return None
    sizes = [extent if isinstance(extent, int) else 56 for extent in (height, width)]
    rows = max(math.prod(sizes), 1)
    depth = 9 * channels
    direct = depth * _cycles(unit, micro, choose_tile(unit, micro, rows, filters, depth), rows, filters) / direct_speed
    best = None
    for side in (2, 4):
        count = max(math.prod(math.ceil(size / side) for size in sizes), 1)
        plan = _plan_winograd(unit, micro, side, count, channels, filters, is_constant, is_batched)
        if plan.cycles < _WINOGRAD_MARGIN * (direct if best is None else best.cycles):
            best = plan
    return best
