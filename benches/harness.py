"""The benchmark harness: starts servers on loopback, generates load and measures CPU time."""

import http.client
import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

# The proxy under test is pinned to the last core. The load generator, upstream and Redis share the others.
CORES = sorted(os.sched_getaffinity(0))
PROXY_CORES = CORES[-1:]
OTHER_CORES = CORES[:-1] or CORES

T = TypeVar("T")
CommandArgument = str | int | Path


def build_secret(index: int) -> str:
    return f"tg_benchmark_secret_{index:020}"


def wait_until(
    description: str, predicate: Callable[[], T], timeout_seconds: float = 120
) -> T:
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"timed out after {timeout_seconds} s waiting for {description}"
            )
        time.sleep(0.002)
    return result


def send_get_request(
    port: int, path: str, headers: dict[str, str] | None = None
) -> tuple[int, bytes]:
    """Returns the response's status and body, or status 0 if the connection fails."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    try:
        connection.request("GET", path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read()
    except OSError:
        return 0, b""
    finally:
        connection.close()


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log_path: Path

    def read_cpu_seconds(self) -> float:
        """Returns the CPU time of all threads, from the nanosecond counters in schedstat."""
        thread_directories = Path(f"/proc/{self.process.pid}/task").iterdir()
        return (
            sum(
                int((thread / "schedstat").read_text().split()[0])
                for thread in thread_directories
            )
            / 1e9
        )

    def read_peak_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def is_listening(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(
                f"the server on port {self.port} exited: {self.log_path.read_text()[-1000:]}"
            )
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0


@dataclass
class BenchEnvironment:
    """A temporary directory and the servers that run in it. `cleanup` kills them and deletes it."""

    directory: Path
    cleanup: ExitStack
    allocated_ports: set[int] = field(default_factory=set)

    def allocate_port(self) -> int:
        while True:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port: int = listener.getsockname()[1]
            if port not in self.allocated_ports:
                self.allocated_ports.add(port)
                return port

    def write_file(self, name: str, text: str) -> Path:
        (self.directory / name).write_text(text)
        return self.directory / name

    def start_server(
        self,
        command: Sequence[CommandArgument],
        port: int,
        cores: Sequence[int] = OTHER_CORES,
    ) -> Server:
        log_path = self.directory / f"{port}.log"
        with log_path.open("wb") as log_file:
            process = subprocess.Popen(
                pin_to_cores(command, cores),
                cwd=self.directory,
                stdout=log_file,
                stderr=log_file,
            )
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        server = Server(process, port, log_path)
        wait_until(f"{command[0]} to listen", server.is_listening)
        return server

    def start_redis(self, *options: CommandArgument) -> Server:
        port = self.allocate_port()
        return self.start_server(
            [
                "redis-server",
                "--bind",
                "127.0.0.1",
                "--port",
                port,
                "--save",
                "",
                *options,
            ],
            port,
        )

    def start_nginx(
        self,
        http_directives: str,
        port: int,
        cores: Sequence[int],
        modules: Sequence[str] = (),
    ) -> Server:
        module_directives = "".join(
            f"load_module /usr/lib/nginx/modules/{module}.so;\n" for module in modules
        )
        config = f"""{module_directives}
            daemon off; master_process off; pid {port}.pid; error_log stderr error; worker_rlimit_nofile 20000;
            events {{ worker_connections 19000; }}
            http {{ access_log off; keepalive_requests 1000000000; client_body_buffer_size 1m; {http_directives} }}"""
        return self.start_server(
            [
                "nginx",
                "-p",
                self.directory,
                "-c",
                self.write_file(f"{port}.conf", config),
            ],
            port,
            cores,
        )

    def start_upstream(self) -> int:
        """Starts an nginx that responds with 1 KiB of JSON, or 1 MiB at /large. Returns its port."""
        body = json.dumps(
            [
                {"id": index, "name": f"item number {index:03}", "stock": 1000}
                for index in range(19)
            ]
        )
        self.write_file("large", "x" * 2**20)
        port = self.allocate_port()
        locations = f"""location / {{ default_type application/json; expires 10m; return 200 '{body}'; }}
            location = /large {{ root {self.directory}; sendfile on; }}"""
        self.start_nginx(
            f"server {{ listen 127.0.0.1:{port} backlog=16384; {locations} }}",
            port,
            OTHER_CORES,
        )
        return port


@contextmanager
def create_environment() -> Iterator[BenchEnvironment]:
    with ExitStack() as cleanup:
        yield BenchEnvironment(
            Path(cleanup.enter_context(TemporaryDirectory(prefix="tollgate-bench-"))),
            cleanup,
        )


def pin_to_cores(command: Sequence[CommandArgument], cores: Sequence[int]) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]


def run_command(command: Sequence[CommandArgument], directory: Path) -> str:
    return subprocess.run(
        pin_to_cores(command, OTHER_CORES),
        cwd=directory,
        check=True,
        capture_output=True,
        text=True,
    ).stdout


@dataclass(frozen=True)
class LoadProfile:
    key_count: int = 1000
    first_key_index: int = 0
    connection_count: int = 64
    method: str = "GET"
    path: str = "/items"
    body: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    scheme: str = "http"
    http2: bool = False
    expects_rejection: bool = False


@dataclass
class Measurement:
    requests_per_second: float
    proxy_us: float
    redis_us: float
    p99_ms: float
    peak_mib: float

    @property
    def total_us(self) -> float:
        return self.proxy_us + self.redis_us


def measure_load(
    environment: BenchEnvironment,
    proxy: Server,
    redis_servers: Sequence[Server],
    load: LoadProfile,
    seconds: int,
) -> Measurement:
    """Measures CPU time per request after a warm-up of 1 s.

    Raises if any request fails or, with `load.expects_rejection`, if more than 20 succeed.
    """
    generate_load = run_h2load if load.http2 else run_wrk
    generate_load(environment, proxy.port, load, 1)
    cpu_seconds_before = [
        server.read_cpu_seconds() for server in (proxy, *redis_servers)
    ]
    request_count, failure_count, p99_ms = generate_load(
        environment, proxy.port, load, seconds
    )
    cpu_seconds_used = [
        server.read_cpu_seconds() - initial
        for server, initial in zip(
            (proxy, *redis_servers), cpu_seconds_before, strict=True
        )
    ]
    if (
        (request_count - failure_count > 20)
        if load.expects_rejection
        else failure_count
    ):
        raise RuntimeError(
            f"{failure_count} of {request_count} requests were rejected or failed (expects_rejection={load.expects_rejection}): {proxy.log_path.read_text()[-1000:]}"
        )
    return Measurement(
        request_count / seconds,
        cpu_seconds_used[0] * 1e6 / request_count,
        sum(cpu_seconds_used[1:]) * 1e6 / request_count,
        p99_ms,
        proxy.read_peak_mib(),
    )


def run_wrk(
    environment: BenchEnvironment, port: int, load: LoadProfile, seconds: int
) -> tuple[int, int, float]:
    """Returns the request count, the count of rejected or failed requests, and the p99 latency in ms."""
    headers = "".join(f'["{name}"] = "{value}", ' for name, value in load.headers)
    script = f"""
        local requests, index, body = {{}}, 0, {f"[==[{load.body}]==]" if load.body else "nil"}
        function init()
          for n = 1, {load.key_count} do
            local key = string.format("tg_benchmark_secret_%020d", {load.first_key_index} + n - 1)
            requests[n] = wrk.format("{load.method}", "{load.path}", {{ {headers}["x-api-key"] = key }}, body)
          end
        end
        function request() index = index % #requests + 1 return requests[index] end
        function done(summary, latency)
          local errors = summary.errors
          print("totals", summary.requests, errors.status + errors.connect + errors.read + errors.write, latency:percentile(99))
        end"""
    options: list[CommandArgument] = [
        "-t1",
        f"-c{load.connection_count}",
        f"-d{seconds}",
        "--timeout",
        30,
    ]
    url = f"{load.scheme}://127.0.0.1:{port}"
    stdout = run_command(
        ["wrk", *options, "-s", environment.write_file("load.lua", script), url],
        environment.directory,
    )
    request_count, failure_count, p99_us = map(int, stdout.split("totals")[1].split())
    return request_count, failure_count, p99_us / 1000


def run_h2load(
    environment: BenchEnvironment, port: int, load: LoadProfile, seconds: int
) -> tuple[int, int, float]:
    """Like `run_wrk`, but over HTTP/2 and with one key. h2load reports no percentiles, so p99 is NaN."""
    options: list[CommandArgument] = [
        "-c",
        8,
        "-m",
        load.connection_count // 8,
        "-D",
        seconds,
        "-H",
        f"x-api-key: {build_secret(0)}",
    ]
    stdout = run_command(
        ["h2load", *options, f"https://127.0.0.1:{port}{load.path}"],
        environment.directory,
    )
    success_count, *failure_counts = map(int, re.findall(r"(\d+) [2-5]xx", stdout))
    return success_count + sum(failure_counts), sum(failure_counts), float("nan")


def print_table(header_row: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a Markdown table."""
    for row in (header_row, ["---"] * len(header_row), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print(flush=True)
