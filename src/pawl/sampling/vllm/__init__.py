"""vLLM behind the Sampler seam, as servers or in this process. `pawl serve` counts as such a server."""
