"""What robomill needs of Slurm and of a compute node."""
