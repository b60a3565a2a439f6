"""Each module here lists its `WORKLOADS`, beside the contenders that they name. See `workloads.Workload`."""
