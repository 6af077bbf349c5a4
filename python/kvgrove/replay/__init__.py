"""The capacity planner, which runs recorded or generated requests without a model or tensors."""
