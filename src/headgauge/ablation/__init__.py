"""What losing heads costs: sweeps, groups and races."""
