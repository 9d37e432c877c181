apiVersion: v2
name: warmcell
description: Jupyter kernels in warm microVMs, on workers that share PostgreSQL and S3
version: 0.1.0
kubeVersion: ">=1.30.0-0" # for a preStop hook that sleeps with no process of its own
