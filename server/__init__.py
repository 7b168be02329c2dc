"""`kimi-k3 serve`: the OpenAI API over one model."""
