"""The files through which a server hands the episodes of outside clients to the trainer."""
