# tollgate in front of an example API, with Redis, Prometheus and Grafana. Run in this directory:
#
#   echo "ADMIN_TOKEN=$(openssl rand -hex 24)" > .env
#   docker compose up --build --detach
#   docker compose exec tollgate tollgate keys create acme
#
# Every port is published on loopback only.
name: tollgate

services:
  tollgate:
    build:
      context: ../..
      dockerfile: examples/docker/Dockerfile
    environment:
      ADMIN_TOKEN: ${ADMIN_TOKEN:?put ADMIN_TOKEN=... in .env}
    volumes:
      # Mount the directory, because a bind-mounted file keeps its old contents when an editor replaces it.
      - ./tollgate:/etc/tollgate:ro
      # The snapshot and the usage spool, for a restart while Redis is unavailable.
      - tollgate:/var/lib/tollgate
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:9881:9881
    read_only: true
    cap_drop: [ALL]
    # Longer than tollgate's graceful shutdown, which takes up to 25 s.
    stop_grace_period: 30s
    restart: unless-stopped
    depends_on:
      api:
        condition: service_started
      redis:
        condition: service_healthy

  # Replace this with your API. Do not publish its ports, or clients could bypass tollgate.
  api:
    image: traefik/whoami:v1.11
    restart: unless-stopped

  redis:
    image: redis:7.4-alpine
    # Redis stores keys, usage and jobs. See docs/redis.md#persistence-and-eviction.
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: ${ADMIN_TOKEN}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tollgate.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/tollgate.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/tollgate.yml:ro
      - ../monitoring/dashboard.json:/etc/grafana/dashboards/tollgate.json:ro
    ports:
      - 127.0.0.1:3000:3000
    restart: unless-stopped

volumes:
  tollgate:
  redis:
  prometheus:
