# `docker compose up` serves ./models on http://127.0.0.1:8000, and keeps uploads in a volume.
# gRPC is on port 8001.
# `docker compose exec opserve admin-token` shows the token that an upload needs.
services:
  opserve:
    build: .
    image: opserve
    pull_policy: build
    entrypoint: [tini, --, admin-token, opserve]
    command: [serve]
    environment:
      OPSERVE_ADMIN_TOKEN: ${OPSERVE_ADMIN_TOKEN:-}
      OPSERVE_API_TOKEN: ${OPSERVE_API_TOKEN:-}
      # With a list, other names are refused, so a web page cannot point its own name at this port.
      OPSERVE_ALLOWED_HOSTS: opserve,${OPSERVE_ALLOWED_HOSTS:-}
      OPSERVE_GRPC_PORT: 8001
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
    ports:
      - 127.0.0.1:${OPSERVE_PORT:-8000}:8000
      - 127.0.0.1:${OPSERVE_GRPC_PORT:-8001}:8001
    volumes:
      - data:/data
      - ./models:/models:ro
    tmpfs:
      - /tmp:exec,mode=1777 # an OpenCL driver loads compiled kernels from here
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: unless-stopped
    stop_grace_period: 70s # an accepted request may take 60

volumes:
  data:
