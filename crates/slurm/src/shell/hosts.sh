# Replaces `scontrol show hostnames`: for each node of the header, the MPIJob's worker that has its cards, or
# else this Pod.
job_hosts() {
  { cat "${OMPI_MCA_orte_default_hostfile:-/etc/mpi/hostfile}" 2>/dev/null || echo 127.0.0.1; } |
    awk -v nodes="$SLURM_JOB_NUM_NODES" '{ host[NR - 1] = $1 } END { for (n = 0; n < nodes; n++) print host[int(n * NR / nodes)] }'
}
first_host() { job_hosts | sed -n 1p; }
