# PostgreSQL, the service, and a daemon for this machine's GPUs (--profile cuda or --profile rocm).
# docs/deployment.md gives the steps and the variables.
name: tilepick

x-daemon: &daemon
  environment:
    TILEPICK_URL: http://service:8000
    TILEPICK_TOKEN: ${TILEPICK_TOKEN:-}
    # A container's host name changes when it is recreated, and the spool is found by the node's name.
    TILEPICK_NODE: ${TILEPICK_NODE:-compose}
  volumes:
    - daemon:/var/lib/tilepick
  depends_on:
    service:
      condition: service_healthy
  init: true
  restart: unless-stopped
  stop_grace_period: 30s

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: tilepick
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tilepick]
      interval: 5s
    restart: unless-stopped

  service:
    image: tilepick-service:0.1.0
    build: {context: .., dockerfile: docker/Dockerfile, target: service}
    environment:
      TILEPICK_DB: postgresql://tilepick@postgres/tilepick
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    ports:
      - ${TILEPICK_LISTEN:-127.0.0.1:8000}:8000
    healthcheck:
      test: [CMD, python3, -c, "import httpx; httpx.get('http://127.0.0.1:8000/healthz').raise_for_status()"]
      interval: 5s
      start_period: 60s
    depends_on:
      postgres:
        condition: service_healthy
    restart: unless-stopped

  cuda:
    <<: *daemon
    profiles: [cuda]
    image: tilepick-cuda:0.1.0
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  rocm:
    <<: *daemon
    profiles: [rocm]
    image: tilepick-rocm:0.1.0
    build: {context: .., dockerfile: docker/Dockerfile, target: rocm}
    devices: [/dev/kfd, /dev/dri]
    # The host's group that owns /dev/kfd: stat -c %g /dev/kfd
    group_add: ["${KFD_GID:-video}"]

volumes:
  postgres:
  daemon:
