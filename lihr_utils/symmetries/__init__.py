"""Finding a task's label-preserving maps from its training examples."""
