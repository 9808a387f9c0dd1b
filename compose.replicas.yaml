# Replicas behind a proxy, on the same ports, and Prometheus on http://127.0.0.1:9090:
#   docker compose -f compose.yaml -f compose.replicas.yaml up
# `--profile grafana` adds a dashboard on http://127.0.0.1:3000.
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
      - 127.0.0.1:${OPSERVE_GRPC_PORT:-8001}:8001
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

  grafana:
    <<: *confined
    profiles: [grafana]
    image: grafana/grafana:12.1.0
    environment:
      # Whoever reaches the port may look, as with Prometheus. There is no account, so nothing can be changed.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/opserve.json
      # It would otherwise call home.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./docker/grafana:/etc/grafana/provisioning:ro
    tmpfs:
      - /tmp:mode=1777
      - /var/lib/grafana:mode=1777

volumes:
  metrics:
