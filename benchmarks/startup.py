"""Times loading and compiling in fresh processes, with an empty kernel cache and with a filled one."""

from __future__ import annotations

import statistics

from benchmarks.fresh import probe_cold_and_warm
from benchmarks.options import chosen_models, common_parser, positive
from benchmarks.report import print_header, print_row, print_setting

STAGES = ("Import", "Load", "Compile", "Load and compile", "First run")


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--repeats", type=positive, default=3, help="processes for each row (default: 3)")
    options = parser.parse_args()
    models = chosen_models(options)

    print_setting(
        f"Back end {options.backend}, batch {options.batch}, threads {options.threads}. Seconds, the median of "
        f"{options.repeats} fresh processes. Load and compile include the imports that they trigger."
    )
    print_header("Model", "Cache", *STAGES)
    for name in models:
        trials = [
            probe_cold_and_warm("startup", name, backend=options.backend, threads=options.threads, batch=options.batch)
            for _ in range(options.repeats)
        ]
        for cache in ("cold", "warm"):
            medians = (statistics.median(trial[cache][stage] for trial in trials) for stage in STAGES)
            print_row(name, cache, *(f"{seconds:.3f}" for seconds in medians))


if __name__ == "__main__":
    main()
