"""What a run keeps on disk: its folder, checkpoints, replay and TensorBoard events."""
