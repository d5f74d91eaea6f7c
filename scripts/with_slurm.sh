#!/usr/bin/env bash
# Run a command beside a Slurm of its own: two nodes on this machine, as n1 and n2.
#
# Everything is in new network and process namespaces. So the daemons have only loopback to listen
# on, and none outlives the command. It needs Debian's slurm-wlm, munge and iproute2, and root.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [ $$ != 1 ]; then
  for program in munged slurmctld slurmd sbatch ip unshare; do
    command -v $program >/dev/null ||
      { echo "There is no $program: apt-get install slurm-wlm munge iproute2" >&2; exit 2; }
  done
  [ "$(id -u)" = 0 ] || { echo "Slurm's daemons need root: run this with sudo." >&2; exit 2; }
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  SLURM_CONF=$folder/slurm.conf unshare --net --pid --uts --kill-child --mount-proc "$0" "$@"
  exit
fi

folder=$(dirname "$SLURM_CONF")
ip link set lo up
# With 127.0.0.1 alone, the C library resolves no name for Slurm, not even localhost.
ip address add 127.0.0.2/8 dev lo
hostname localhost

chmod 755 "$folder"
mungekey --keyfile="$folder/munge.key"
munged --key-file="$folder/munge.key" --socket="$folder/munge" --pid-file="$folder/munged.pid" \
  --seed-file="$folder/munge.seed" --log-file="$folder/munged.log" --force 2>/dev/null

cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
# A requeued job waits until its credential has expired.
AuthInfo=socket=$folder/munge,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
CONF
mkdir "$folder"/{state,n1,n2}
slurmctld
slurmd -N n1
slurmd -N n2

for _ in $(seq 100); do
  if [ "$(sinfo -h -p main -t idle -o %D 2>/dev/null)" = 2 ]; then
    # Not `exec`: the first process of a namespace must collect the orphans.
    "$@" <&0 &
    wait $!
    exit
  fi
  sleep 0.2
done
echo "Slurm has not come up." >&2
tail -n 5 "$folder"/*.log >&2
exit 1
