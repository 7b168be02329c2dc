"""Messages to segments of a prompt, replies to messages, and pictures to patches."""
