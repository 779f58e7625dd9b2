"""Starts each proxy under test, configured to look up the API key, apply a per-minute and a per-hour limit, and respond."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import (
    CORES,
    PROXY_CORES,
    BenchEnvironment,
    Server,
    build_secret,
    send_get_request,
    wait_until,
)

UNREACHABLE_LIMIT = 100_000_000


@dataclass(frozen=True)
class Workload:
    upstream_port: int
    key_count: int = 1000
    per_minute: int = UNREACHABLE_LIMIT
    per_hour: int = UNREACHABLE_LIMIT
    is_cached: bool = False
    # Certificate and private key files. If set, the proxy listens with TLS.
    tls: tuple[Path, Path] | None = None


@dataclass(frozen=True)
class ConfigOverrides:
    """TOML fragments and settings for tollgate's config. A non-empty `limits` replaces the workload's limits."""

    limits: str = ""
    upstream: str = ""
    extra_sections: str = ""
    access_log: bool = False
    thread_count: int = 1


NO_OVERRIDES = ConfigOverrides()


@dataclass
class TollgateServer(Server):
    metrics_port: int
    config_path: Path


def build_tollgate_config(
    workload: Workload,
    store_section: str,
    overrides: ConfigOverrides,
    port: int,
    metrics_port: int,
) -> str:
    tls = (
        f'tls = {{ cert = "{workload.tls[0]}", key = "{workload.tls[1]}" }}'
        if workload.tls
        else ""
    )
    limits = (
        overrides.limits
        or f'limits = ["{workload.per_minute}/minute", "{workload.per_hour}/hour"]'
    )
    cache = (
        '[[routes]]\npath = "/"\ncache = { ttl = "10m", shared = true }'
        if workload.is_cached
        else ""
    )
    key_sections = "".join(
        f'[[keys]]\nid = "key-{index}"\nsecret = "{build_secret(index)}"\n'
        for index in range(workload.key_count)
    )
    return f"""
        [server]
        listen = "127.0.0.1:{port}"
        threads = {overrides.thread_count}
        {tls}
        [metrics]
        listen = "127.0.0.1:{metrics_port}"
        [log]
        access = {json.dumps(overrides.access_log)}
        {store_section}
        [upstreams.api]
        url = "http://127.0.0.1:{workload.upstream_port}"
        {overrides.upstream}
        [plans.default]
        {limits}
        {cache}
        {overrides.extra_sections}
        {key_sections}"""


def start_tollgate(
    environment: BenchEnvironment,
    binary: Path,
    workload: Workload,
    store_section: str = "",
    overrides: ConfigOverrides = NO_OVERRIDES,
) -> TollgateServer:
    port, metrics_port = environment.allocate_port(), environment.allocate_port()
    config_path = environment.write_file(
        "proxy.toml",
        build_tollgate_config(workload, store_section, overrides, port, metrics_port),
    )
    server = environment.start_server(
        [binary, "run"], port, CORES[-overrides.thread_count :]
    )
    wait_until(
        "tollgate to be ready",
        lambda: send_get_request(metrics_port, "/ready")[0] == 200,
    )
    return TollgateServer(
        server.process, port, server.log_path, metrics_port, config_path
    )


def build_redis_section(port: int) -> str:
    return f'[redis]\nurl = "redis://127.0.0.1:{port}"'


def start_nginx_proxy(
    environment: BenchEnvironment,
    workload: Workload,
    zone_directives: str,
    limit_directives: str,
    modules: tuple[str, ...] = (),
) -> Server:
    port = environment.allocate_port()
    key_id_map = " ".join(
        f"{build_secret(index)} key-{index};" for index in range(workload.key_count)
    )
    tls = (
        f"ssl http2; ssl_certificate {workload.tls[0]}; ssl_certificate_key {workload.tls[1]}"
        if workload.tls
        else ""
    )
    http_directives = f"""
        map_hash_bucket_size 512; map_hash_max_size 524288; map $http_x_api_key $key_id {{ {key_id_map} }}
        proxy_cache_path {environment.directory}/cache keys_zone=responses:1m; open_file_cache max=16; proxy_max_temp_file_size 0;
        upstream api {{ server 127.0.0.1:{workload.upstream_port}; keepalive 10000; keepalive_requests 1000000000; }}
        {zone_directives}
        server {{
          listen 127.0.0.1:{port} backlog=16384 {tls};
          proxy_http_version 1.1; proxy_set_header Connection "";
          location / {{
            if ($key_id = "") {{ return 401; }}
            {limit_directives} {"proxy_cache responses;" if workload.is_cached else ""} proxy_pass http://api;
          }}
        }}"""
    return environment.start_nginx(http_directives, port, PROXY_CORES, modules)


def start_nginx_limit_req(
    environment: BenchEnvironment, workload: Workload, _redis_port: int = 0
) -> Server:
    """limit_req has no per-hour rate, so the hourly limit is a per-minute rate with a burst of `per_hour`."""
    limits = {
        "minute": (workload.per_minute, workload.per_minute),
        "hour": (max(workload.per_hour // 60, 1), workload.per_hour),
    }
    zone_directives = " ".join(
        f"limit_req_zone $key_id zone={name}:32m rate={rate}r/m;"
        for name, (rate, _) in limits.items()
    )
    limit_directives = " ".join(
        f"limit_req zone={name} burst={min(burst, 10**6)} nodelay;"
        for name, (_, burst) in limits.items()
    )
    return start_nginx_proxy(
        environment,
        workload,
        zone_directives,
        f"{limit_directives} limit_req_status 429; limit_req_log_level info;",
    )


def start_nginx_lua(
    environment: BenchEnvironment, workload: Workload, redis_port: int
) -> Server:
    """Counts fixed windows with one Redis script call per request on pooled connections, as Lua gateways do."""
    counter_script = """local counts = {}
        for n, seconds in ipairs({ 60, 3600 }) do
          counts[n] = redis.call('INCR', KEYS[n])
          if counts[n] == 1 then redis.call('EXPIRE', KEYS[n], seconds) end
        end
        return counts"""
    limit_directives = f"""access_by_lua_block {{
          local store, key_id = require("nginx.redis"):new(), ngx.var.key_id
          assert(store:connect("127.0.0.1", {redis_port}))
          package.loaded.count = package.loaded.count or assert(store:script("load", [[{counter_script}]]))
          local counts = assert(store:evalsha(package.loaded.count, 2, key_id .. ":minute", key_id .. ":hour"))
          store:set_keepalive(0, 256)
          ngx.header["X-RateLimit-Remaining"] = math.max({workload.per_minute} - counts[1], 0)
          if counts[1] > {workload.per_minute} or counts[2] > {workload.per_hour} then return ngx.exit(429) end
        }}"""
    return start_nginx_proxy(
        environment,
        workload,
        "",
        limit_directives,
        ("ndk_http_module", "ngx_http_lua_module"),
    )


def start_haproxy(
    environment: BenchEnvironment, workload: Workload, _redis_port: int = 0
) -> Server:
    port = environment.allocate_port()
    key_id_map = environment.write_file(
        "key_ids.map",
        "".join(
            f"{build_secret(index)} key-{index}\n"
            for index in range(workload.key_count)
        ),
    )
    cache = (
        ["http-request cache-use responses", "http-response cache-store responses"]
        if workload.is_cached
        else []
    )
    sections = {
        "global": ["nbthread 1", "maxconn 4000"],
        "defaults": [
            "mode http",
            "http-reuse always",
            *(f"timeout {kind} 30s" for kind in ("client", "server", "connect")),
        ],
        "cache responses": ["total-max-size 16", "max-age 600"],
        "backend minute": [
            "stick-table type string size 1m expire 1m store http_req_rate(1m)"
        ],
        "backend hour": [
            "stick-table type string size 1m expire 1h store http_req_rate(1h)"
        ],
        "listen api": [
            f"bind 127.0.0.1:{port}",
            f"http-request set-var(req.key_id) hdr(x-api-key),map({key_id_map})",
            "http-request deny status 401 if !{ var(req.key_id) -m found }",
            "http-request track-sc0 var(req.key_id) table minute",
            "http-request track-sc1 var(req.key_id) table hour",
            f"http-request deny status 429 if {{ sc0_http_req_rate gt {workload.per_minute} }}",
            f"http-request deny status 429 if {{ sc1_http_req_rate gt {workload.per_hour} }}",
            *cache,
            f"server api 127.0.0.1:{workload.upstream_port}",
        ],
    }
    config = "".join(
        f"{name}\n" + "".join(f"  {line}\n" for line in lines)
        for name, lines in sections.items()
    )
    return environment.start_server(
        ["haproxy", "-db", "-f", environment.write_file("haproxy.cfg", config)],
        port,
        PROXY_CORES,
    )


def start_traefik(
    environment: BenchEnvironment, workload: Workload, redis_port: int
) -> Server | None:
    """Returns None if Traefik is not on the PATH (Debian has no package), or if the workload needs a cache.

    Traefik does not validate the API key.
    """
    if workload.is_cached or not shutil.which("traefik"):
        return None
    port = environment.allocate_port()
    shared_options = {
        "sourceCriterion": {"requestHeaderName": "x-api-key"},
        "redis": {"endpoints": [f"127.0.0.1:{redis_port}"]},
    }
    limits = {"1m": workload.per_minute, "1h": workload.per_hour}
    routing = {
        "middlewares": {
            period: {
                "rateLimit": {
                    "period": period,
                    "average": count,
                    "burst": count,
                    **shared_options,
                }
            }
            for period, count in limits.items()
        },
        "routers": {
            "all": {
                "rule": "PathPrefix(`/`)",
                "middlewares": list(limits),
                "service": "api",
            }
        },
        "services": {
            "api": {
                "loadBalancer": {
                    "servers": [{"url": f"http://127.0.0.1:{workload.upstream_port}"}]
                }
            }
        },
    }
    settings = {
        "global": {"checkNewVersion": False, "sendAnonymousUsage": False},
        "entryPoints": {"web": {"address": f"127.0.0.1:{port}"}},
        "providers": {
            "file": {
                "filename": str(
                    environment.write_file("routing.yml", json.dumps({"http": routing}))
                )
            }
        },
    }
    command = [
        "traefik",
        f"--configFile={environment.write_file('traefik.yml', json.dumps(settings))}",
    ]
    server = environment.start_server(command, port, PROXY_CORES)
    wait_until(
        "Traefik's routes",
        lambda: send_get_request(port, "/", {"x-api-key": build_secret(0)})[0] == 200,
    )
    return server


ProxyStarter = Callable[[BenchEnvironment, Workload, int], Server | None]


def get_proxy_starters(binary: Path) -> dict[str, ProxyStarter]:
    """Returns a start function for each proxy name. Each takes a Redis port, which some ignore."""
    return {
        "tollgate + Redis": lambda environment, workload, redis_port: start_tollgate(
            environment, binary, workload, build_redis_section(redis_port)
        ),
        "nginx + Lua + Redis": start_nginx_lua,
        "Traefik + Redis": start_traefik,
        "tollgate, embedded": lambda environment, workload, _: start_tollgate(
            environment, binary, workload
        ),
        "HAProxy stick tables": start_haproxy,
        "nginx limit_req": start_nginx_limit_req,
    }
