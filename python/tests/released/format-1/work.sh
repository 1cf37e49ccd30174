echo "HPURUN_THROUGHPUT=$((10 + 40 * ${WORLD_SIZE:-1}))"
exit "${CODE:-0}"
