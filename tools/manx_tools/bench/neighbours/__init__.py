"""Real services beside real batch work, under each way of sharing a machine."""
