"""`make bench`: Manx beside its peers, in one run."""
