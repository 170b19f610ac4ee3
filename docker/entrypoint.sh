#!/bin/sh
set -e
# Ray accepts work only from its own nodes, so the service joins as a node with zero CPUs.
if [ -n "$GYOJI_RAY_ADDRESS" ]; then
    ray start --address="$GYOJI_RAY_ADDRESS" --num-cpus=0
fi
exec "$@"
