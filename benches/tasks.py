"""Measures wall time and memory of startup, reloads, CLI commands, Airtable tables, waiting requests and queues."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from features import THOUSAND_ROUTES
from harness import (
    OTHER_CORES,
    PROXY_CORES,
    BenchEnvironment,
    CommandArgument,
    LoadProfile,
    build_secret,
    create_environment,
    measure_load,
    print_table,
    send_get_request,
    wait_until,
)
from proxies import (
    ConfigOverrides,
    TollgateServer,
    Workload,
    build_redis_section,
    build_tollgate_config,
    start_tollgate,
)

# A task takes the environment, the binary and the store's config section, and yields (label, formatted value) pairs.
TaskResults = Iterator[tuple[str, str]]
Task = Callable[[BenchEnvironment, Path, str], TaskResults]


def measure_duration(operation: Callable[[], object]) -> str:
    start_time = time.perf_counter()
    operation()
    seconds = time.perf_counter() - start_time
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def measure_command(environment: BenchEnvironment, *arguments: CommandArgument) -> str:
    command = list(map(str, arguments))
    return measure_duration(
        lambda: subprocess.run(
            command, cwd=environment.directory, check=True, stdout=subprocess.DEVNULL
        )
    )


def measure_startup(
    environment: BenchEnvironment, binary: Path, port: int, metrics_port: int
) -> str:
    servers = []

    def start_and_wait_until_ready() -> None:
        servers.append(environment.start_server([binary, "run"], port, PROXY_CORES))
        wait_until(
            "tollgate to be ready",
            lambda: send_get_request(metrics_port, "/ready")[0] == 200,
        )

    return f"{measure_duration(start_and_wait_until_ready)}, {servers[0].read_peak_mib():.0f} MiB"


def measure_lifecycle(
    environment: BenchEnvironment, binary: Path, store_section: str
) -> TaskResults:
    port, metrics_port = environment.allocate_port(), environment.allocate_port()
    environment.write_file(
        "proxy.toml",
        build_tollgate_config(
            Workload(environment.start_upstream()),
            store_section,
            ConfigOverrides(),
            port,
            metrics_port,
        ),
    )
    yield "`check`, 1,000 keys", measure_command(environment, binary, "check")
    yield (
        "`explain --key`",
        measure_command(environment, binary, "explain", "GET", "/", "--key", "key-1"),
    )
    yield (
        "Start to ready, 1,000 keys",
        measure_startup(environment, binary, port, metrics_port),
    )
    yield (
        "`/metrics`",
        measure_duration(lambda: send_get_request(metrics_port, "/metrics")),
    )


def measure_many_routes(
    environment: BenchEnvironment, binary: Path, store_section: str
) -> TaskResults:
    proxy = start_tollgate(
        environment,
        binary,
        Workload(environment.start_upstream()),
        store_section,
        ConfigOverrides(extra_sections=THOUSAND_ROUTES),
    )
    for index in range(1000):
        send_get_request(
            proxy.port, f"/v1/kind{index}/1", {"x-api-key": build_secret(0)}
        )
    yield (
        "`/metrics`, 1,000 routes in use",
        measure_duration(lambda: send_get_request(proxy.metrics_port, "/metrics")),
    )

    def reload_config() -> None:
        proxy.config_path.write_text(
            proxy.config_path.read_text() + '\n[[routes]]\npath = "/new"\nauth = "none"'
        )
        proxy.process.send_signal(signal.SIGHUP)
        wait_until("the reload", lambda: send_get_request(proxy.port, "/new")[0] == 200)

    yield "Reload, 1,000 routes and 1,000 keys", measure_duration(reload_config)


def build_stored_keys_task(stored_key_count: int) -> Task:
    def measure_stored_keys(
        environment: BenchEnvironment, binary: Path, store_section: str
    ) -> TaskResults:
        port, metrics_port, admin_port = (
            environment.allocate_port(),
            environment.allocate_port(),
            environment.allocate_port(),
        )
        admin_overrides = ConfigOverrides(
            extra_sections=f'[admin]\nlisten = "127.0.0.1:{admin_port}"\ntoken = "benchmark-admin-token"'
        )
        environment.write_file(
            "proxy.toml",
            build_tollgate_config(
                Workload(environment.start_upstream(), key_count=0),
                store_section,
                admin_overrides,
                port,
                metrics_port,
            ),
        )
        environment.write_file(
            "keys.csv",
            "id,secret\n"
            + "".join(
                f"key-{index},{build_secret(index)}\n"
                for index in range(stored_key_count)
            ),
        )
        yield (
            f"`keys import`, {stored_key_count:,} keys",
            measure_command(environment, binary, "keys", "import", "keys.csv"),
        )
        yield (
            f"`keys list --json`, {stored_key_count:,} keys",
            measure_command(environment, binary, "keys", "list", "--json"),
        )
        yield (
            f"`keys create`, {stored_key_count:,} keys",
            measure_command(environment, binary, "keys", "create", "one-more"),
        )
        yield (
            f"Start to ready, {stored_key_count:,} stored keys",
            measure_startup(environment, binary, port, metrics_port),
        )
        auth_headers = {"authorization": "Bearer benchmark-admin-token"}
        yield (
            f"Admin search, {stored_key_count:,} keys",
            measure_duration(
                lambda: send_get_request(
                    admin_port, "/api/keys?search=nobody", auth_headers
                )
            ),
        )

    return measure_stored_keys


def measure_published_table(
    environment: BenchEnvironment, binary: Path, store_section: str
) -> TaskResults:
    """Serves 50,000 records as one page, because fetching 500 pages at Airtable's rate limit takes minutes."""
    record_fields = (
        {"name": f"name {index}", "kind": f"kind {index % 500}", "size": index}
        for index in range(50_000)
    )
    environment.write_file(
        "page",
        json.dumps(
            {"records": [{"id": "rec", "fields": fields} for fields in record_fields]}
        ),
    )
    port = environment.allocate_port()
    environment.start_nginx(
        f"server {{ listen 127.0.0.1:{port}; root {environment.directory}; try_files /page =404; }}",
        port,
        OTHER_CORES,
    )
    route = '[[routes]]\npath = "/t"\nairtable = { base = "appX", table = "T", fields = ["name", "kind", "size"] }'
    proxy = start_tollgate(
        environment,
        binary,
        Workload(port),
        store_section,
        ConfigOverrides(upstream='preset = "airtable"', extra_sections=route),
    )
    loads = {
        "whole": LoadProfile(path="/t", connection_count=8),
        "whole, gzipped": LoadProfile(
            path="/t", connection_count=8, headers=(("Accept-Encoding", "gzip"),)
        ),
        "filtered to 100": LoadProfile(path="/t?kind=kind+7"),
    }
    for name, load in loads.items():
        yield (
            f"Table of 50,000 records, {name}",
            f"{measure_load(environment, proxy, [], load, 2).proxy_us:,.0f} µs CPU",
        )


def measure_waiting_requests(
    environment: BenchEnvironment, binary: Path, store_section: str
) -> TaskResults:
    overrides = ConfigOverrides(limits='limits = ["1/minute"]\nmax_wait = "1h"')
    proxy = start_tollgate(
        environment,
        binary,
        Workload(environment.start_upstream()),
        store_section,
        overrides,
    )
    with ExitStack() as client_sockets:
        for index in range(11_000):
            client = client_sockets.enter_context(
                socket.create_connection(("127.0.0.1", proxy.port))
            )
            client.sendall(
                f"GET / HTTP/1.1\r\nHost: x\r\nx-api-key: {build_secret(index % 1000)}\r\n\r\n".encode()
            )
        wait_until(
            "10,000 requests to be waiting",
            lambda: (
                b'waiters{for="limit"} 10000'
                in send_get_request(proxy.metrics_port, "/metrics")[1]
            ),
        )
        cpu_seconds_before = proxy.read_cpu_seconds()
        time.sleep(3)
        yield (
            "10,000 requests waiting",
            f"{proxy.read_peak_mib():.0f} MiB, {(proxy.read_cpu_seconds() - cpu_seconds_before) / 3:.1%} of a core",
        )


def measure_queue(
    environment: BenchEnvironment, binary: Path, store_section: str
) -> TaskResults:
    with (environment.directory / "fsync-test").open("wb", buffering=0) as file:
        start_time = time.perf_counter()
        for _ in range(300):
            file.write(b"x" * 4096)
            os.fsync(file.fileno())
    yield (
        "Single fsyncs of this disk",
        f"{300 / (time.perf_counter() - start_time):,.0f}/s",
    )
    deferred_queue = ConfigOverrides(
        extra_sections='[[routes]]\npath = "/items"\nqueue = { every = "3650d" }'
    )
    proxy = start_tollgate(
        environment,
        binary,
        Workload(environment.start_upstream()),
        store_section,
        deferred_queue,
    )
    result = measure_load(
        environment,
        proxy,
        [],
        LoadProfile(method="POST", body=json.dumps({"text": "x" * 200})),
        3,
    )
    yield "Durable accepts, 64 connections", f"{result.requests_per_second:,.0f}/s"
    proxy.config_path.write_text(
        proxy.config_path.read_text().replace('{ every = "3650d" }', "true")
    )
    wait_until("the first delivery", lambda: get_delivered_count(proxy))
    initial_count, start_time = get_delivered_count(proxy), time.perf_counter()
    time.sleep(3)
    yield (
        "Deliveries, in order",
        f"{(get_delivered_count(proxy) - initial_count) / (time.perf_counter() - start_time):,.0f}/s",
    )


def get_delivered_count(proxy: TollgateServer) -> int:
    lines = send_get_request(proxy.metrics_port, "/metrics")[1].splitlines()
    return sum(
        int(line.split()[-1])
        for line in lines
        if line.startswith(b"tollgate_jobs_finished_total")
    )


TASKS: dict[str, Task] = {
    "lifecycle": measure_lifecycle,
    "routes": measure_many_routes,
    "keys": build_stored_keys_task(100_000),
    "million": build_stored_keys_task(1_000_000),
    "table": measure_published_table,
    "waiting": measure_waiting_requests,
    "queue": measure_queue,
}


def run_suite(binary: Path, name_filter: str, _seconds: int, _round_count: int) -> None:
    rows: dict[str, list[str]] = {}
    for task in (task for name, task in TASKS.items() if name_filter in name):
        for uses_redis in (False, True):
            with create_environment() as environment:
                persistence_options = (
                    ("--appendonly", "yes", "--appendfsync", "always")
                    if task is measure_queue
                    else ()
                )
                store_section = (
                    build_redis_section(
                        environment.start_redis(*persistence_options).port
                    )
                    if uses_redis
                    else ""
                )
                for name, value in task(environment, binary, store_section):
                    rows.setdefault(name, [name]).append(value)
    print_table(["Task", "Embedded", "With Redis"], list(rows.values()))
