"""Run directories, checkpoints and TensorBoard files."""
