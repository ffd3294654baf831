"""The forward passes that take the place of transformers' own."""
