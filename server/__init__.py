"""The server behind `kimi-k3 serve`, which offers one model through the OpenAI API.

`app` receives a request, `schema` validates it, and `prompts` encodes it. `completion` then makes a job for each of its
choices. The `engine` runs the jobs of all requests together, and draws their tokens with `sampling`. `replies` turns
those tokens into the chunks that `completion` sends to the client. `defaults` holds the settings that a checkpoint
states, which the command shares.
"""
