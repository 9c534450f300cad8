"""The two servers: the rollout API, and the embedded inference server in `server.inference`."""
