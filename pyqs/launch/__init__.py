"""Starting and stopping nodes. Local, SSH and Slurm nodes differ in nothing else."""
