"""A module for each operator: its signature, its manual and the shapes of its results. The extension does the work."""
