"""`Model`, and the edits that need to trace a model or to ask the runtime."""
