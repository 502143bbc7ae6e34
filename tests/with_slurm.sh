#!/usr/bin/env bash
# Runs a command beside a two-node Slurm cluster on loopback, and stops the cluster afterwards. Needs root.
set -euo pipefail
state=$(mktemp -d)
chmod 755 "$state"
daemons=()
# shellcheck disable=SC2317  # The trap calls it.
stop() {
    # A job's helper outlives the daemons unless it has reported to the controller.
    scancel --user root 2>/dev/null || true
    for _ in {1..100}; do
        [[ -n $(squeue -h 2>/dev/null) ]] || break
        sleep 0.2
    done
    kill -KILL "${daemons[@]}" 2>/dev/null || true
    wait 2>/dev/null
    rm -rf "$state"
}
trap stop EXIT

read -r controller_port first_port second_port < <(python3 -c "
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(('127.0.0.1', 0)) for _ in range(3)]))")
# A requeued job is delayed by cred_expire seconds.
export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<EOF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$controller_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$state/munge.socket,cred_expire=5
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=node1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$first_port CPUs=1
NodeName=node2 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$second_port CPUs=1
PartitionName=test Nodes=node1,node2 Default=YES State=UP
EOF
mkdir "$state/controller" "$state/node1" "$state/node2"
(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")

munged --foreground --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munge.pid" --seed-file="$state/munge.seed" &>"$state/munge.log" &
daemons+=($!)
for _ in {1..50}; do [[ -S $state/munge.socket ]] || sleep 0.1; done
slurmctld -D &>"$state/controller.log" &
daemons+=($!)
for node in node1 node2; do
    slurmd -D -N "$node" &>"$state/$node.log" &
    daemons+=($!)
done

for _ in {1..60}; do
    if [[ $(sinfo -h -o %t 2>/dev/null) == idle ]]; then
        "$@"
        exit
    fi
    sleep 0.5
done
tail "$state"/*.log >&2
exit 1
