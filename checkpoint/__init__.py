"""Loading a checkpoint, choosing where its weights go, and saving one."""
