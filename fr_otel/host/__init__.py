"""What this machine shows of processes, sockets, GPUs and links. Any call may block."""
