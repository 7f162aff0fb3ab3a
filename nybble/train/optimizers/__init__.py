"""The update rules and the learning rate's schedule."""
