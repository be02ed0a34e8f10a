"""Chooses tiles, blocks and algorithms from a model of the core. Any choice is correct; only speed depends on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from dunnock.backends.cpu.gemm.micro_kernel import Tile
from dunnock.backends.cpu.target import Dot, VectorUnit
from dunnock.ir.dims import Dim

_LEAST_BATCHED_EXTENT = 32
_UNKNOWN_EXTENT = 840
"""Large, and a multiple of every likely tile."""
_MOST_ROWS = 8
"""Each row of a tile may need a register for its address."""
_MOST_VECTORS = 8
FIRST_CACHE_BYTES = 32 << 10
_LEAST_PASS_DEPTH = 128
_MEMORY_BYTES_PER_CYCLE = 6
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


def tiles_for(unit: VectorUnit, is_integer: bool = False) -> Iterator[Tile]:
    is_split = is_integer and unit.dot not in (Dot.VNNI, Dot.SDOT)
    for vectors in range(1, _MOST_VECTORS + 1):
        operands = (1 if unit.dot is Dot.SIGNS else 2) * vectors + 4 if is_split else vectors + 1
        most_rows = min((unit.registers - operands) // vectors, _MOST_ROWS)
        yield from (Tile(rows, vectors, unit.lanes) for rows in range(most_rows, 0, -1))


def _cycles(tile: Tile, rows: int, columns: int, dot: Dot | None = None) -> float:
    """For one step of depth, on a core that starts two multiply-adds and two loads in a cycle."""

    def cycles(height: int) -> float:
        if dot is Dot.MAGNITUDES:
            # Four instructions for each sum, and three to prepare each vector of weights.
            return ((4 * height + 3) * tile.vectors + height / 2 + 2) / 3
        # It takes eight accumulators to hide the latency of each. Loads take slots even when they are not the limit.
        return max(height * tile.vectors, height + tile.vectors, 8) / 2 + (height + 1.5 * tile.vectors) / 6

    whole, rest = divmod(rows, tile.rows)
    return math.ceil(columns / tile.columns) * (whole * cycles(tile.rows) + (cycles(rest) if rest else 0))


@functools.lru_cache(1024)
def choose_tile(unit: VectorUnit, rows: int, columns: int, depth: int, is_integer: bool = False) -> Tile:
    """A panel must leave room in the cache for the next one, and for the rows. A tile of rows reads it only once."""
    fitting = (
        tile
        for tile in tiles_for(unit, is_integer)
        if tile.vectors <= 2 or rows <= tile.rows or 4 * depth * tile.columns <= unit.cache_bytes // 4
    )
    return min(fitting, key=lambda tile: _cycles(tile, rows, columns, unit.dot if is_integer else None))


def choose_passes(unit: VectorUnit, rows: int, columns: int, depth: int, parts: int) -> int:
    """How many shares to take a float panel in. It divides `parts`."""
    tile = choose_tile(unit, rows, columns, 1)
    size = 4 * depth * tile.columns
    if rows <= tile.rows or size <= unit.cache_bytes // 4:
        return 1
    counts = range(math.ceil(size / (unit.cache_bytes // 6)), max(depth // _LEAST_PASS_DEPTH, 1) + 1)
    return next((count for count in counts if parts % count == 0), 1)


def repays_lines(unit: VectorUnit, lines: int, width: int, columns: int, depth: int, is_integer: bool) -> bool:
    """Whether tiles that keep to one line of an image waste little, and the weights can stay cached between lines."""
    by_line, whole = (
        _cycles(choose_tile(unit, rows, columns, depth, is_integer), rows, columns, unit.dot if is_integer else None)
        for rows in (width, lines * width)
    )
    return 4 * depth * columns <= unit.cache_bytes // 4 and lines * by_line <= 1.05 * whole


def choose_whole_tile(unit: VectorUnit, rows: int, columns: int) -> Tile:
    """For a kernel whose last tile costs as much as any other."""
    return min(
        (t for t in tiles_for(unit) if t.vectors <= 4),
        key=lambda tile: _cycles(tile, math.ceil(rows / tile.rows) * tile.rows, columns),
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
    unit: VectorUnit, threads: int, tile: Tile, rows: int, columns: int, depth: int, row_depth: int, is_packed: bool
) -> Blocking:
    """Small weights stay in the cache while short blocks of rows pass; large ones pass once for each long block."""
    streams = 4 * depth * columns > unit.cache_bytes // 2
    room = unit.cache_bytes // 2 if streams or not is_packed else FIRST_CACHE_BYTES // 2
    most = max(room // (4 * row_depth * tile.rows), 1)
    all_tiles, panels = math.ceil(rows / tile.rows), math.ceil(columns / tile.columns)
    blocks = max(math.ceil(all_tiles / most), math.ceil(2 * threads / panels) if threads > 1 and is_packed else 1)
    return Blocking(math.ceil(all_tiles / blocks), streams and is_packed)


@dataclass(frozen=True)
class WinogradPlan:
    side: int
    tile: Tile
    block: int
    prefetches: bool
    cycles: float


def _plan_winograd(
    unit: VectorUnit, side: int, count: int, channels: int, filters: int, is_constant: bool, is_batched: bool
) -> WinogradPlan:
    points = (side + 2) ** 2
    weight_bytes = 4 * points * channels * filters
    streams = weight_bytes > unit.cache_bytes
    # Weights from beyond the cache should serve many tiles; with nearer ones, the tiles themselves should stay near.
    most = max(unit.cache_bytes // (1 if streams else 4) // (4 * points * channels), 16)
    blocks = math.ceil(count / most)

    def gemm_cycles(tile: Tile, block: int) -> float:
        whole, rest = divmod(count, block)
        last = min(math.ceil(rest / tile.rows) * tile.rows, block)
        return points * channels * (whole * _cycles(tile, block, filters) + _cycles(tile, last, filters))

    even = math.ceil(count / blocks)
    options = [
        (tile, block)
        for tile in tiles_for(unit)
        if tile.vectors <= 4 and (is_constant or filters % tile.columns == 0)
        for block in (even, math.ceil(even / tile.rows) * tile.rows if blocks > 1 else even)
    ]
    tile, block = min(options, key=lambda option: gemm_cycles(*option))
    transforms = count * points * 4 * (channels + filters) / unit.lanes
    cycles = max(gemm_cycles(tile, block), weight_bytes / _MEMORY_BYTES_PER_CYCLE) + transforms
    if is_batched and blocks == 1 and weight_bytes > 3 * unit.cache_bytes:
        # Small images share each reading of the weights, if whole tiles serve a lone image about as well.
        exact = min((t for t, _ in options if count % t.rows == 0), key=lambda t: gemm_cycles(t, count))
        if gemm_cycles(exact, count) < 1.1 * gemm_cycles(tile, block):
            tile = exact
            block = count * (2 * most // count)
    return WinogradPlan(side, tile, block, streams, cycles)


def choose_winograd(
    unit: VectorUnit,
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
    direct = depth * _cycles(choose_tile(unit, rows, filters, depth), rows, filters) / direct_speed
    best = None
    for side in (2, 4):
        count = max(math.prod(math.ceil(size / side) for size in sizes), 1)
        plan = _plan_winograd(unit, side, count, channels, filters, is_constant, is_batched)
        if plan.cycles < _WINOGRAD_MARGIN * (direct if best is None else best.cycles):
            best = plan
    return best
