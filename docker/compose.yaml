# The service alone:
#   docker compose -f docker/compose.yaml up
# With a Ray cluster for the jobs' simulations:
#   export GYOJI_RAY_ADDRESS=ray-head:6379 RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml --profile ray up --scale ray-worker=4
name: gyoji

x-ray-token: &ray-token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:-}

# The Ray nodes publish no ports, and their network has no external access.
x-ray-node: &ray-node
  image: gyoji
  pull_policy: never
  profiles: [ray]
  networks: [ray]
  environment: *ray-token
  init: true
  restart: unless-stopped
  shm_size: 1gb
  healthcheck:
    disable: true

services:
  gyoji:
    image: gyoji
    build: ..
    ports: ["127.0.0.1:8000:8000"]
    networks: [default, ray]
    environment:
      <<: *ray-token
      GYOJI_TOKEN: ${GYOJI_TOKEN:-}
      GYOJI_INFERENCE_TOKEN: ${GYOJI_INFERENCE_TOKEN:-}
      GYOJI_RAY_ADDRESS: ${GYOJI_RAY_ADDRESS:-}
    volumes: ["data:/data"]
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on:
      ray-head:
        condition: service_started
        required: false

  ray-head:
    <<: *ray-node
    command: ray start --block --head --port=6379 --num-cpus=0 --include-dashboard=false

  ray-worker:
    <<: *ray-node
    command: ray start --block --address=ray-head:6379
    depends_on: [ray-head]

networks:
  ray:
    internal: true

volumes:
  data:
