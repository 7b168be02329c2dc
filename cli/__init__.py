"""The `kimi-k3` command. It is installed with the package, and not published with a checkpoint."""
