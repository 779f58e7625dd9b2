"""Compares tollgate with other rate limiters, on the same workloads in the same run."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

from harness import (
    LoadProfile,
    Measurement,
    create_environment,
    measure_load,
    print_table,
)
from proxies import Workload, get_proxy_starters

WORKLOADS = {
    "pass": (Workload(0), LoadProfile()),
    "pass, 100,000 keys": (
        Workload(0, key_count=100_000),
        LoadProfile(key_count=100_000),
    ),
    "flood": (
        Workload(0, key_count=1, per_minute=10, per_hour=60),
        LoadProfile(key_count=1, expects_rejection=True),
    ),
    "cached": (Workload(0, is_cached=True), LoadProfile()),
}


def run_suite(binary: Path, name_filter: str, seconds: int, round_count: int) -> None:
    """Runs every proxy once per round, so that variation in machine load affects all of them equally."""
    results: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for name, (workload, load) in WORKLOADS.items():
        for _ in range(round_count if name_filter in name else 0):
            for proxy_name, start_proxy in get_proxy_starters(binary).items():
                with create_environment() as environment:
                    redis = environment.start_redis()
                    if proxy := start_proxy(
                        environment,
                        replace(workload, upstream_port=environment.start_upstream()),
                        redis.port,
                    ):
                        results[name, proxy_name].append(
                            measure_load(environment, proxy, [redis], load, seconds)
                        )
    column_formats = {
        "total_us": ".1f",
        "redis_us": ".1f",
        "requests_per_second": ",.0f",
        "p99_ms": ".1f",
        "peak_mib": ".0f",
    }
    rows = [
        [
            *names,
            *(
                format(
                    median(
                        getattr(measurement, column) for measurement in measurements
                    ),
                    format_spec,
                )
                for column, format_spec in column_formats.items()
            ),
        ]
        for names, measurements in results.items()
    ]
    print_table(
        [
            "Workload",
            "Proxy",
            "CPU µs",
            "Redis CPU µs",
            "Requests/s",
            "p99 ms",
            "Peak MiB",
        ],
        rows,
    )
