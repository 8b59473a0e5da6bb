"""What a run over one file and a run over a corpus share: from the flags to rows and results."""
