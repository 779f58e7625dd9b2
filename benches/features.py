"""Measures CPU time per request with each feature enabled. Transport scenarios also measure nginx."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from harness import (
    BenchEnvironment,
    LoadProfile,
    Measurement,
    Server,
    create_environment,
    measure_load,
    print_table,
    run_command,
    wait_until,
)
from proxies import (
    UNREACHABLE_LIMIT,
    ConfigOverrides,
    Workload,
    build_redis_section,
    start_nginx_limit_req,
    start_tollgate,
)

BUCKET_LIMIT = f'{{ rate = "{UNREACHABLE_LIMIT}/second", burst = {UNREACHABLE_LIMIT} }}'
FIVE_LIMITS = f"""limits = [{BUCKET_LIMIT}, "{UNREACHABLE_LIMIT}/minute", "{UNREACHABLE_LIMIT}/hour", {{ rate = "{UNREACHABLE_LIMIT}/day", window = "fixed" }},
    "{UNREACHABLE_LIMIT}/month"]"""
THOUSAND_ROUTES = "".join(
    f'[[routes]]\npath = "/v1/kind{index}/{{id}}"\n' for index in range(1000)
)
SHARED_LIMIT_ROUTE = f'[[routes]]\npath = "/"\nlimits = [{{ rate = "{UNREACHABLE_LIMIT}/minute", by = "all" }}]'
EXTRA_HEADERS = tuple(
    (f"X-Header-Number-{index}", "some value that is about this long")
    for index in range(20)
)


@dataclass(frozen=True)
class Scenario:
    load: LoadProfile = field(default_factory=LoadProfile)
    overrides: ConfigOverrides = field(default_factory=ConfigOverrides)
    variants: tuple[str, ...] = ("embedded", "redis")


def build_burst_scenario(burst_size: int) -> Scenario:
    return Scenario(
        overrides=ConfigOverrides(
            limits=f'limits = [{{ rate = "100000/second", burst = {burst_size} }}]'
        )
    )


TRANSPORT_VARIANTS = ("embedded", "nginx")
SCENARIOS = {
    "Plain GET": Scenario(variants=("embedded", "redis", "nginx")),
    "Access log on": Scenario(overrides=ConfigOverrides(access_log=True)),
    "Two threads": Scenario(overrides=ConfigOverrides(thread_count=2)),
    "20 more headers": Scenario(
        LoadProfile(headers=EXTRA_HEADERS), variants=TRANSPORT_VARIANTS
    ),
    "POST of 1 KiB": Scenario(
        LoadProfile(method="POST", body="x" * 1024), variants=TRANSPORT_VARIANTS
    ),
    "POST of 100 KiB": Scenario(
        LoadProfile(key_count=10, method="POST", body="x" * 102_400),
        variants=TRANSPORT_VARIANTS,
    ),
    "Response of 1 MiB": Scenario(
        LoadProfile(path="/large"), variants=TRANSPORT_VARIANTS
    ),
    "TLS": Scenario(LoadProfile(scheme="https"), variants=TRANSPORT_VARIANTS),
    "HTTP/2": Scenario(
        LoadProfile(scheme="https", http2=True), variants=TRANSPORT_VARIANTS
    ),
    "One connection per request": Scenario(
        LoadProfile(headers=(("Connection", "close"),)), variants=TRANSPORT_VARIANTS
    ),
    "9,000 connections": Scenario(
        LoadProfile(connection_count=9000), variants=TRANSPORT_VARIANTS
    ),
    "Invalid keys": Scenario(
        LoadProfile(key_count=100_000, first_key_index=10**6, expects_rejection=True),
        variants=("embedded", "redis", "nginx"),
    ),
    "1,000 routes": Scenario(
        LoadProfile(path="/v1/kind777/Abc%20d"),
        ConfigOverrides(extra_sections=THOUSAND_ROUTES),
    ),
    "Five limits, one a bucket": Scenario(
        overrides=ConfigOverrides(limits=FIVE_LIMITS)
    ),
    "Burst of 10": build_burst_scenario(10),
    "Burst of 100,000": build_burst_scenario(100_000),
    "Concurrency": Scenario(
        overrides=ConfigOverrides(
            limits=f'limits = ["{UNREACHABLE_LIMIT}/minute"]\nconcurrency = 100'
        )
    ),
    # A large limit's expiry log has at most 100 entries. With only 100 keys, every log stays full.
    "Full sliding windows": Scenario(
        LoadProfile(key_count=100),
        ConfigOverrides(
            limits=f'limits = ["{UNREACHABLE_LIMIT}/second", "{UNREACHABLE_LIMIT}/2s"]'
        ),
    ),
    'One limit with by = "all"': Scenario(
        overrides=ConfigOverrides(extra_sections=SHARED_LIMIT_ROUTE)
    ),
    "A managed upstream": Scenario(
        overrides=ConfigOverrides(upstream=f'limits = ["{UNREACHABLE_LIMIT}/minute"]')
    ),
    "Redis with 1 ms latency": Scenario(variants=("delayed_redis",)),
    "Redis Cluster": Scenario(variants=("cluster",)),
    "Redis Cluster, five limits": Scenario(
        overrides=ConfigOverrides(limits=FIVE_LIMITS), variants=("cluster",)
    ),
}


def start_redis_cluster(environment: BenchEnvironment) -> tuple[str, list[Server]]:
    options = ("--cluster-enabled", "yes", "--cluster-config-file")
    nodes = [
        environment.start_redis(
            *options, f"node{index}.conf", "--cluster-port", environment.allocate_port()
        )
        for index in range(3)
    ]
    addresses = [f"127.0.0.1:{node.port}" for node in nodes]
    run_command(
        ["redis-cli", "--cluster", "create", *addresses, "--cluster-yes"],
        environment.directory,
    )

    def is_cluster_ready() -> bool:
        return all(
            "state:ok"
            in run_command(
                ["redis-cli", "-p", node.port, "cluster", "info"], environment.directory
            )
            for node in nodes
        )

    wait_until("the cluster to form", is_cluster_ready)
    return f'[redis]\ncluster = ["redis://{addresses[0]}"]', nodes


def start_store(
    environment: BenchEnvironment, variant: str
) -> tuple[str, list[Server]]:
    """Starts the store for `variant`. Returns its config section and the servers whose CPU time is measured."""
    if variant == "cluster":
        return start_redis_cluster(environment)
    if variant == "embedded":
        return "", []
    redis, port = environment.start_redis(), environment.allocate_port()
    if variant == "delayed_redis":
        environment.start_server(
            [sys.executable, Path(__file__).with_name("delay.py"), port, redis.port],
            port,
        )
        return build_redis_section(port), [redis]
    return build_redis_section(redis.port), [redis]


def generate_certificate(environment: BenchEnvironment) -> tuple[Path, Path]:
    files = environment.directory / "cert.pem", environment.directory / "key.pem"
    key_options = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=localhost",
    ]
    run_command(
        [
            "openssl",
            "req",
            "-x509",
            *key_options,
            "-out",
            files[0],
            "-keyout",
            files[1],
        ],
        environment.directory,
    )
    return files


def measure_scenario(
    binary: Path, scenario: Scenario, variant: str, seconds: int
) -> Measurement:
    with create_environment() as environment:
        workload = Workload(environment.start_upstream())
        workload = (
            replace(workload, tls=generate_certificate(environment))
            if scenario.load.scheme == "https"
            else workload
        )
        if variant == "nginx":
            return measure_load(
                environment,
                start_nginx_limit_req(environment, workload),
                [],
                scenario.load,
                seconds,
            )
        store_section, servers = start_store(environment, variant)
        return measure_load(
            environment,
            start_tollgate(
                environment, binary, workload, store_section, scenario.overrides
            ),
            servers,
            scenario.load,
            seconds,
        )


def run_suite(binary: Path, name_filter: str, seconds: int, round_count: int) -> None:
    rows = []
    for name, scenario in SCENARIOS.items():
        if name_filter not in name:
            continue
        results = [
            {
                variant: measure_scenario(binary, scenario, variant, seconds)
                for variant in scenario.variants
            }
            for _ in range(round_count)
        ]
        cells = dict.fromkeys(("embedded", "redis", "nginx"), "")
        for variant in scenario.variants:
            total_us, redis_us = (
                median(
                    getattr(round_results[variant], attribute)
                    for round_results in results
                )
                for attribute in ("total_us", "redis_us")
            )
            cells[variant if variant in cells else "redis"] = (
                f"{total_us:.1f} ({redis_us:.1f})" if redis_us else f"{total_us:.1f}"
            )
        rows.append(
            [
                name,
                *cells.values(),
                f"{max(round_results[scenario.variants[0]].peak_mib for round_results in results):.0f}",
            ]
        )
    print_table(
        [
            "CPU µs per request",
            "Embedded",
            "With Redis (Redis CPU µs)",
            "nginx limit_req",
            "Peak MiB",
        ],
        rows,
    )
