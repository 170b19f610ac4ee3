#!/usr/bin/env bash
# One episode of the ring with curl and jq: query a hosted policy for one action, apply it, then
# let the policy run the rest of the episode.
set -euo pipefail
url=${1:-http://127.0.0.1:8000}
post_json() { curl --silent --fail-with-body --json "$2" "$url/v1/$1"; }

env=envs/$(post_json envs '{"scenario": "ring"}' | jq --raw-output .id)
observation=$(post_json "$env/reset" '{"seed": 1}' | jq '{observation}')
action=$(post_json policies/pretrained-ring/act "$observation" | jq '{action}')
post_json "$env/step" "$action" | jq --compact-output '{step, reward}'
post_json "$env/step" '{"policy": "pretrained-ring", "steps": 1000}' | jq --compact-output .metrics
curl --silent --fail --request DELETE "$url/v1/$env"
