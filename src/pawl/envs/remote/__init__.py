"""Problems and rewards from a server: `env.use: openenv` and `env.use: http`."""
