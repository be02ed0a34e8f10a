"""Shows each session's planned memory beside the measured rise in resident memory."""

from __future__ import annotations

from benchmarks.fresh import probe_cold_and_warm
from benchmarks.options import chosen_models, common_parser, positive
from benchmarks.report import print_header, print_row, print_setting

PARTS = ("weights", "activations", "scratch", "total")


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--threads", type=positive, default=2)
    options = parser.parse_args()
    models = chosen_models(options)

    print_setting(
        f"Back end {options.backend}, batch {options.batch}, threads {options.threads}. MB are 10^6 bytes. The rise "
        "is from before `load` to after a few runs, with the Model dropped and the libraries already loaded."
    )
    planned_titles = (f"{part.capitalize()} MB" for part in PARTS)
    print_header("Model", *planned_titles, "Rise MB, cold cache", "Rise MB, warm cache", "Arena / largest live set")
    for name in models:
        found = probe_cold_and_warm(
            "memory", name, backend=options.backend, threads=options.threads, batch=options.batch
        )
        cold, warm = found["cold"], found["warm"]
        sizes = (*(cold[part] for part in PARTS), cold["rise"], warm["rise"])
        ratio = f"{cold['activations'] / cold['largest_live']:.2f}x" if cold["largest_live"] else "-"
        print_row(name, *(f"{size / 1e6:.2f}" for size in sizes), ratio)


if __name__ == "__main__":
    main()
