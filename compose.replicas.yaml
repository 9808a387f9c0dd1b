# Replicas behind a proxy, on the same port, and Prometheus on http://127.0.0.1:9090:
#   docker compose -f compose.yaml -f compose.replicas.yaml up
x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  restart: unless-stopped

services:
  opserve:
    ports: !reset []
    deploy:
      replicas: 3
    environment:
      OPSERVE_SHUTDOWN_DELAY_S: 3 # the proxy checks readiness once a second

  proxy:
    <<: *confined
    image: haproxy:3.2
    command: [haproxy, -W, -db, -f, /etc/opserve/haproxy.cfg]
    depends_on: [opserve]
    ports:
      - 127.0.0.1:${OPSERVE_PORT:-8000}:8000
    volumes:
      - ./docker/haproxy.cfg:/etc/opserve/haproxy.cfg:ro

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    # /metrics needs the API token if there is one, and Prometheus takes that only from a file.
    entrypoint:
      - sh
      - -c
      - >-
        printenv OPSERVE_API_TOKEN >/tmp/api-token &&
        exec prometheus --config.file=/etc/opserve/prometheus.yml --storage.tsdb.path=/prometheus
    environment:
      OPSERVE_API_TOKEN: ${OPSERVE_API_TOKEN:-none}
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./docker/prometheus.yml:/etc/opserve/prometheus.yml:ro
      - metrics:/prometheus
    tmpfs:
      - /tmp:mode=1777

volumes:
  metrics:
