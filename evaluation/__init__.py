"""Running models over a user's text: scoring their experts, and comparing two of them."""
