"""The two kinds of replica and the tensor-parallel ranks: all of the workers' Ray."""
