"""What the tokenizer and the processor are built from: the vocabulary, the chat format, reply parsing and images."""
