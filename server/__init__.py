"""The rollout API; the embedded inference server, in `server.inference`; and `server.viewer`."""
