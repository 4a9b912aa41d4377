#!/usr/bin/env bash
# Train on two hosts of two ranks each, cut the link between them, and resume on three ranks of one host.
# The hosts are network namespaces, so this needs Linux, root and iproute2. Status 77 means that it cannot make them.
#
#   sudo PYTHON=.venv/bin/python examples/two_hosts.sh
set -euo pipefail

PYTHON=${PYTHON:-python3}
TIMEOUT=${TIMEOUT:-15}  # seconds that a rank waits for a silent one
GRACE=10                # seconds more, for Python to shut down
examples=$(dirname "$(realpath "$0")")
hosts=("holdall-$$-0" "holdall-$$-1")
made=()
work=$(mktemp -d)
export OMP_NUM_THREADS=1

stop() { for host in "${made[@]}"; do ip netns pids "$host" | xargs -r kill -KILL 2>/dev/null || true; done; }
clean_up() {
    stop
    for host in "${made[@]}"; do ip netns delete "$host"; done
    rm -rf "$work"
}
trap clean_up EXIT
trap 'exit 130' HUP INT TERM

fail() {
    tail -n 20 "$work"/*.log >&2
    echo "failed: $1" >&2
    exit 1
}

await() {  # seconds, then a command that must succeed by then
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

for host in "${hosts[@]}"; do
    ip netns add "$host" || { echo "cannot make a network namespace: that needs root and iproute2" >&2; exit 77; }
    made+=("$host")
done
ip link add wire netns "${hosts[0]}" type veth peer name wire netns "${hosts[1]}" || exit 77
for node in 0 1; do
    ip -n "${hosts[node]}" address add "10.77.0.$((node + 1))/30" dev wire
    ip -n "${hosts[node]}" link set wire up
    ip -n "${hosts[node]}" link set lo up
done

echo "== Two hosts, two ranks each"
# Each rank notes how and when it ended. It ignores torchrun's SIGTERM, so it has to notice the fault for itself.
noted='trap "" TERM; "$@" >"$0/rank$RANK.log" 2>&1; echo "$? $(date +%s%3N)" >"$0/rank$RANK.end"'
for node in 0 1; do
    GLOO_SOCKET_IFNAME=wire ip netns exec "${hosts[node]}" "$PYTHON" -m torch.distributed.run \
        --nnodes 2 --node-rank "$node" --nproc-per-node 2 --master-addr 10.77.0.1 --no-python bash -c "$noted" "$work" \
        "$PYTHON" "$examples/resumable.py" "$work/resumed" --steps 10000 --timeout "$TIMEOUT" \
        >"$work/host$node.log" 2>&1 &
    disown
done
await 180 grep -qs "saved step 20," "$work/rank0.log" || fail "training did not get to step 20"

sleep 0.1
ip -n "${hosts[1]}" link set wire down
cut=$(date +%s%3N)
cat "$work/rank0.log"
echo "== The link is down"
for rank in 0 1 2 3; do
    await $((TIMEOUT + GRACE)) test -s "$work/rank$rank.end" || fail "rank $rank hangs"
    read -r status ended <"$work/rank$rank.end"
    error=$(grep "^error: .*lost contact" "$work/rank$rank.log") || fail "rank $rank gave no clear error"
    said=$(date -r "$work/rank$rank.log" +%s%3N)
    echo "rank $rank spoke after $((said - cut)) ms and ended after $((ended - cut)) ms, with status $status: $error"
    ((status == 1 && ended - cut <= (TIMEOUT + GRACE) * 1000)) || fail "rank $rank ended late, or with another status"
    ! grep -q Traceback "$work/rank$rank.log" || fail "rank $rank printed a traceback"
done
stop

echo "== One host, three ranks"
saved=$(sed -n 's/^saved step \([0-9]*\),.*/\1/p' "$work/rank0.log" | tail -n 1)
steps=$((saved + 20))
on_first_host() { GLOO_SOCKET_IFNAME=lo ip netns exec "${hosts[0]}" timeout --foreground 180 "$PYTHON" "$@"; }
on_first_host -m torch.distributed.run --nproc-per-node 3 --master-addr 127.0.0.1 --master-port 29501 \
    "$examples/resumable.py" "$work/resumed" --steps "$steps" >"$work/resumed.log" 2>&1 || fail "resuming"
cat "$work/resumed.log"
grep -q "^starting after step [1-9]" "$work/resumed.log" || fail "it started afresh"

echo "== One process, unbroken"
on_first_host "$examples/resumable.py" "$work/unbroken" --steps "$steps" >"$work/unbroken.log" 2>&1 || fail "one process"
PYTHONPATH="$examples${PYTHONPATH:+:$PYTHONPATH}" "$PYTHON" -B - "$work" <<'END' || fail "the weights differ"
import sys

import holdall
import torch
from resumable import build

models = {name: build() for name in ("resumed", "unbroken")}
first, second = (holdall.distributed.load(f"{sys.argv[1]}/{name}", model) for name, model in models.items())
pairs = zip(*(model.parameters() for model in models.values()), strict=True)
gap = torch.stack([(one - other).abs().max() for one, other in pairs]).max().item()
print(f"after step {first['step']}, the weights differ by at most {gap:.1e}")
sys.exit(not (first == second and gap <= 1e-5))
END
