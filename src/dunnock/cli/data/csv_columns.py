"""Matches the columns of a validation file to those of the training file."""

from pathlib import Path

from dunnock.cli.data.csv_files import Table
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array


def _feature_titles(table: Table) -> list[str]:
    return [title for at, title in enumerate(table.titles) if at != table.label_column]


def in_order_of(training: Table, table: Table, path: Path) -> Array:
    """A validation file's features, as the training file orders them."""
    wanted, given = _feature_titles(training), _feature_titles(table)
    if not given and table.label_column != training.label_column:
        raise error(
            f"{str(path)!r} has no header, and the training data's label is not its last column",
            "give both files a header",
        )
    if not wanted or not given or wanted == given:
        return table.features
    places = {title: at for at, title in enumerate(given)}
    if places.keys() != set(wanted) or len(places) < len(given):
        mine, theirs = zip(*((a, b) for a, b in zip(given, wanted) if a != b))
        raise error(
            f"{str(path)!r} has the columns {quoted(mine[:5])} where the training data has {quoted(theirs[:5])}",
            "give each column its own title, the same in both files",
        )
    return table.features[:, [places[title] for title in wanted]]
