# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  opserve:
    build:
      target: gpu
    image: opserve:gpu
    environment:
      # With `auto`, a broken driver would go unnoticed while the CPU took every call.
      OPSERVE_DEVICE: ${OPSERVE_DEVICE:-cuda}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
