"""The files of `logprobe score`: reading rows, writing results and resuming a run."""
