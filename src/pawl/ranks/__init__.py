"""Training on several processes. Rank 0 runs the job and alone writes; the others lend it their devices."""
