"""Node classification tasks from a user's edge table and node table."""
