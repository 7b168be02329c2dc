"""The bytes of the weights: their formats, their places in the files, and their mappings."""
