# Your cluster, for --profile slurm. What is null is left to Slurm.
partition: null
gpu_partition: null
account: null
qos: null
gpu_qos: null
gpu_type: null
scratch: null # a folder on each node's own disk, such as $TMPDIR
