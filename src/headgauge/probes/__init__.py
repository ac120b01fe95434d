"""Finds which head does which job, from attention patterns and from ablation on probes."""
