"""What pawl keeps on disk: run folders, their logs and checkpoints, and saved models."""
