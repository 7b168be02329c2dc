"""Running the network: the runtime, `generate`, images in a prompt, and recorded decoding steps."""
