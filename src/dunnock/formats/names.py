"""Names for a model's ends, which are the keys of a dict although a file may list one twice."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def distinct_names(names: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """A name that comes again gains its place in the list. The new name is none of `taken`."""
    unavailable = {*names, *taken}
    distinct: dict[str, None] = {}
    for place, name in enumerate(names):
        if name in distinct:
            while name in unavailable:
                name = f"{name}_{place}"
            unavailable.add(name)
        distinct[name] = None
    return list(distinct)
