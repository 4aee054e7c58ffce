# A Ray head, two worker nodes, two front ends and nginx. See docs/scaling.md.
#   RAY_AUTH_TOKEN=$(openssl rand -hex 32) docker compose -f deploy/ray/compose.yml up
name: opserve-ray

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  logging:
    driver: local

x-ray-environment: &ray-environment
  # Ray runs any code for whoever connects, so it has a token, and publishes no port.
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random string}
  RAY_USAGE_STATS_ENABLED: 0

x-node: &node
  <<: *confined
  build: &build
    context: ../..
    target: cpu
    args:
      WITH_RAY: 1
  # Always from this checkout, so that every node has one version.
  pull_policy: build
  environment: *ray-environment
  networks: [ray]
  # Workers map the stored ops' weights from here, and save workspaces here.
  volumes: ["state:/var/lib/opserve"]
  # Ray's object store, which holds the tensors in flight.
  shm_size: 8gb
  # The image's own check is for a front end.
  healthcheck:
    disable: true

x-joining: &joining
  <<: *node
  depends_on:
    head:
      condition: service_healthy

x-front-end: &front-end
  <<: *confined
  build: *build
  pull_policy: build
  # A front end needs a node beside it. That node takes no work, and ends when the head does.
  command:
    - sh
    - -c
    - |
      while :; do
        ray start --block --address=head:6379 --num-cpus=0 --num-gpus=0
        sleep 2
      done &
      exec opserve serve --ray-address=head:6379
  environment:
    <<: *ray-environment
    # With no keys, a front end refuses to start unless nginx is published on loopback.
    OPSERVE_PUBLISHED_HOST: ${OPSERVE_HOST:-127.0.0.1}
    OPSERVE_ALLOW_ANONYMOUS: ${OPSERVE_ALLOW_ANONYMOUS:-}
    OPSERVE_ALLOW_HOSTS: ${OPSERVE_ALLOW_HOSTS:-}
    OPSERVE_API_KEYS: ${OPSERVE_API_KEYS:-}
    OPSERVE_STATE_DIR: /var/lib/opserve
  volumes: ["state:/var/lib/opserve"]
  networks: [ray, front]
  shm_size: 8gb
  depends_on: [head]
  # Longer than --shutdown-timeout, so that accepted calls finish.
  stop_grace_period: 70s

services:
  head:
    <<: *node
    command: ray start --block --head --port=6379 --num-cpus=0 --include-dashboard=false
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('head', 6379), 2)"]
      interval: 3s
      start_period: 60s

  worker:
    <<: *joining
    # Ray would round the limit below down, and so declare no CPU for a node with under one.
    command:
      - sh
      - -c
      - |
        cores=$$(python -c 'from opserve_kernels.host import usable_cores; print(usable_cores())')
        exec ray start --block --address=head:6379 --num-cpus=$$cores
    # These share one host, so each has a part of it, which Ray and opserve both respect.
    cpus: ${WORKER_CPUS:-1}
    deploy:
      replicas: 2

  gpu-worker:
    <<: *joining
    profiles: [gpu]
    build:
      <<: *build
      target: gpu
    command: ray start --block --address=head:6379 --num-cpus=0
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  front-1: *front-end
  front-2: *front-end

  nginx:
    <<: *confined
    image: nginx:1.28-alpine
    user: nginx
    entrypoint: [nginx, -e, stderr, -g, "daemon off;"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    ports: ["${OPSERVE_HOST:-127.0.0.1}:${OPSERVE_PORT:-8000}:8000"]
    networks: [front]
    # nginx looks up their addresses only as it starts.
    depends_on:
      front-1: &watched
        condition: service_healthy
        restart: true
      front-2: *watched

volumes:
  state:

networks:
  front:
  ray:
    internal: true
