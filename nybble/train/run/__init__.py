"""A run as it is stored: its folder, what its checkpoints say of it, and what may change when it resumes."""
