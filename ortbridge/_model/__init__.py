"""The user's file: reading, checking, weights, edits and saving."""
