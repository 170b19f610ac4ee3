#!/usr/bin/env bash
# Builds the Dockerfile with docker, or with buildah if no Docker engine is running, then starts,
# tests and stops the image. Arguments are passed to the build.
set -euo pipefail
cd "$(dirname "$0")/.."

image=localhost/gyoji-smoke
name=gyoji-smoke-$$
port=${PORT:-18000}
token=$(python3 -c 'import secrets; print(secrets.token_hex())')

if docker info >/dev/null 2>&1; then
    docker build --tag "$image" "$@" .
    trap 'docker rm --force --volumes "$name" >/dev/null' EXIT
    docker run --name "$name" --publish "127.0.0.1:$port:8000" --env "GYOJI_TOKEN=$token" "$image" &
    run_in_container() { docker exec "$name" "$@"; }
    terminate_server() { docker kill --signal TERM "$name" >/dev/null; }
else
    export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
    buildah build --pull-never --format docker --tag "$image" "$@" .
    buildah from --pull-never --name "$name" "$image" >/dev/null
    trap 'terminate_server 2>/dev/null || true; wait; buildah rm "$name" >/dev/null' EXIT
    # A chroot shares the host's network, so the server listens only on loopback.
    run_in_container() {
        buildah run --env GYOJI_HOST=127.0.0.1 --env "GYOJI_PORT=$port" --env "GYOJI_TOKEN=$token" \
            "$name" -- "$@"
    }
    terminate_server() { run_in_container sh -c 'kill -TERM "$(cat /tmp/server.pid)"'; }
    # shellcheck disable=SC2016,SC2046
    run_in_container sh -c 'echo $$ >/tmp/server.pid; exec "$@"' sh $(buildah inspect --format \
        '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}{{range .OCIv1.Config.Cmd}}{{.}} {{end}}' "$name") &
fi
server_pid=$!

GYOJI_TOKEN=$token python3 docker/smoke_client.py "http://127.0.0.1:$port"
run_in_container healthcheck.py
[[ $(run_in_container id --user) != 0 ]]
echo "healthy, and not root"
cuda_version=$(run_in_container python -c 'import torch; print(torch.version.cuda)')

start_ms=$(date +%s%3N)
terminate_server
wait "$server_pid"
echo "stopped cleanly $(($(date +%s%3N) - start_ms)) ms after SIGTERM"

if [[ $cuda_version != None ]]; then
    echo "torch is built for CUDA $cuda_version, which makes the image gigabytes larger" >&2
    exit 1
fi
